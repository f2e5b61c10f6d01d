"""A template applied to what the models drew, with the quality of each structure that it delivers."""

from collections.abc import Mapping

from nnunet_pelvic.case import Structure
from nnunet_pelvic.geometry.volume import Mask
from nnunet_pelvic.inference.one_model import Drawn
from nnunet_pelvic.inference.quality import Flag, StructureQuality
from nnunet_pelvic.structures.derivation import Piece, Sources, apply_template
from nnunet_pelvic.structures.template import Template


def under_template(
    template: Template, given: Sources, drawn: Mapping[Structure, Drawn], *, add: bool
) -> tuple[list[Piece], dict[str, Drawn]]:
    """The pieces to deliver, and by name those that have a quality: all but the outline and the clinic's own."""
    pieces = list(apply_template(template, given, "add" if add else "new").values())
    assessed = {}
    for piece in pieces:
        structure = piece.delivered
        roots = [drawn[root] for root in piece.roots if root in drawn]
        if roots and not structure.recipe:
            assessed[structure.name] = Drawn(structure, roots[0].mask, _renamed(roots[0], structure.name))
        elif structure.recipe or piece.flags:
            mask = structure.shape.on(given.grid)
            assessed[structure.name] = Drawn(structure, mask, _derived(piece, mask, roots))
    return pieces, assessed


def _renamed(drawn: Drawn, name: str) -> StructureQuality:
    old = drawn.structure.name
    flags = tuple(Flag(code=flag.code, message=name + flag.message.removeprefix(old)) for flag in drawn.quality.flags)
    return drawn.quality.model_copy(update={"flags": flags, "sources": () if name == old else (old,)})


def _derived(piece: Piece, mask: Mask, roots: list[Drawn]) -> StructureQuality:
    """It is as doubtful as the most doubtful of the models' structures that it comes from."""
    return StructureQuality(
        confidence=0.0 if piece.unknown else min((root.quality.confidence for root in roots), default=1.0),
        volume_cc=round(mask.volume_cc, 2),
        check_first=(),
        flags=tuple(Flag(code=code, message=message) for code, message in piece.flags),
        sources=tuple(root.structure.name for root in roots),
        derived=True,
        notes=tuple(piece.notes),
    )
