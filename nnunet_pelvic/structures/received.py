"""What a clinic receives under a template, in the form in which it is scored."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nnunet_pelvic.case import Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.structures import sources
from nnunet_pelvic.structures.matching import match_name, protocol_masks, whole_structures
from nnunet_pelvic.structures.names import organ_named, side_of, spellings
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec
from nnunet_pelvic.structures.sources import PATIENT, TARGET, ModelOutput
from nnunet_pelvic.structures.template import KEPT_CHARACTERS, Entry, Template


def as_received(
    template: Template,
    structures: Sequence[Structure],
    grid: Grid,
    *,
    patients: Sequence[Structure] = (),
    ct: Callable[[], Volume | None] = lambda: None,
    protocol: Protocol | None = None,
) -> tuple[list[Structure], list[str]]:
    """One side of a comparison under the template's names, and why any entry could not be derived.

    An entry that this side has drawn already stays as it is. What the clinic draws itself is left out, and so is what
    is derived from that alone. `original_name` is the ROI's name in its file, or the entry's if it is derived here.

    Args:
        patients: The reference's ROIs, when `structures` are a prediction. Only the clinic's own are taken from them.
        ct: Gives the CT, for a body outline that neither side has.
        protocol: Gives further names of the organs.
    """
    from nnunet_pelvic.structures.derivation import Deriver, Piece, Sources

    def body() -> Mask:
        scan = ct()
        if scan is None:
            raise InputError(f"The template {template.name} needs the body outline. Export it, or the CT.")
        return body_mask(scan).on(grid)

    organs = [s for s in structures if not _is_clinics(s.name, template)]
    if protocol:
        organs += _unions_of_parts(organs, protocol, grid)
    clinics = [s for s in (patients or structures) if _is_clinics(s.name, template) or sources.is_outline(s.name)]
    deriver = Deriver(template, Sources(grid, [ModelOutput(organs, protocol, is_joined=True)], clinics, body=body))

    def make(entry: Entry) -> Piece:
        held = Deriver.held(entry, organs)
        if held and entry.is_derived and (held[0].recipe or not entry.is_made_of_namesake):
            return deriver.as_it_is(held[0])
        piece = deriver.make(entry)
        if entry.is_derived:  # a target that the clinic has drawn goes before one that is derived from its other ROIs
            held = Deriver.held(entry, clinics) if piece.unknown or not piece.roots else []
        elif not piece.unknown:
            held = []
        return deriver.as_it_is(held[0]) if held else piece

    received = []
    failures = []
    for entry, piece in deriver.run(make).items():
        if piece.unknown and entry.is_derived:
            failures.append(f"{entry.name} is not derived: {piece.unknown}.")
            continue
        same = next((root for root in piece.roots if root.shape is piece.structure.shape), None)
        if piece.roots:
            written = (same.original_name or same.name) if same else entry.name
            ours = any(root.ours for root in piece.roots)
            received.append(replace(piece.structure, name=entry.name, original_name=written, ours=ours))
    return received, failures


def _unions_of_parts(structures: Sequence[Structure], protocol: Protocol, grid: Grid) -> list[Structure]:
    """The protocol's unions that have no ROI of their own, where all their parts have."""
    named = {match_name(structure.name, protocol) for structure in structures}
    lacking = [name for name in whole_structures(set(filter(None, named)), protocol) if name not in named]
    masks = protocol_masks(structures, protocol, grid, outline=False).masks if lacking else {}
    return [Structure(name, masks[name]) for name in lacking if name in masks]


def _is_clinics(name: str, template: Template) -> bool:
    """Whether an ROI is a target, or something else that the template leaves to the clinic to draw."""
    named = [entry.name for entry in template.structures if entry.is_blank]
    for entry in template.structures:
        owned = (sources.split_owner(source, ()) for source in (*entry.parts, *entry.guides))
        named += [source for owner, source in owned if owner == PATIENT or "*" in source]
    is_named = any(sources.fits_pattern(name, pattern) for pattern in named)
    return bool(TARGET.match(name)) or (is_named and not organ_named(name))


def received_protocol(template: Template, protocols: Sequence[Protocol]) -> Protocol | None:
    """The entries that come from these models, with their sources' open ends; None if there is no such entry.

    An entry that only selects or renames a structure answers to all of that structure's names.
    """
    models = [ModelOutput.planned(protocol) for protocol in protocols]
    specs = {s: m.protocol[s.name] for m in models if m.protocol for s in m.structures}
    origins: dict[Entry, list[StructureSpec]] = {}
    for entry in template.structures:
        origins[entry] = []
        for source in entry.parts:
            earlier = template.entry_named(source, before=entry)
            if earlier:
                origins[entry] += origins[earlier]
            elif sources.split_owner(source, models)[0] != PATIENT:
                # A protocol that this template has shaped already knows the entry, and may not know its sources.
                found = (sources.of_models(name, models) for name in (source, source.rpartition(":")[2], entry.name))
                origins[entry] += [specs[structure] for structure in next(filter(None, found), [])[:1]]

    entries = [entry for entry in template.structures if entry.deliver and origins[entry]]
    taken: set[str] = set()

    def is_free(name: str) -> bool:
        """A protocol gives each spelling to one structure."""
        is_new = taken.isdisjoint(spellings(name))
        taken.update(spellings(name) if is_new else ())
        return is_new

    entries = [entry for entry in entries if is_free(entry.name[:KEPT_CHARACTERS])]
    selected = {origins[entry][0].name: entry for entry in reversed(entries) if _is_selected(entry, template)}
    tables: list[dict[str, Any]] = []
    for entry in entries:
        first = origins[entry][0]
        is_same = selected.get(first.name) is entry
        names = [entry.name, *((first.name, *first.aliases) if is_same else ())]
        table = first.model_dump(include={"color", "fma", "sex", "serial", "outline"}) if is_same else {}
        table["name"] = entry.name[:KEPT_CHARACTERS]
        side = side_of(table["name"])
        table["aliases"] = [name for name in names if side_of(name) in (None, side or first.side) and is_free(name)]
        table["open_ends"] = sorted({end for spec in origins[entry] for end in spec.open_ends})
        if is_same and selected.keys() >= set(first.union_of):
            table["union_of"] = [selected[part].name[:KEPT_CHARACTERS] for part in first.union_of]
        tables.append(table | ({"color": entry.color} if entry.color else {}))
    if all(table.get("outline") for table in tables):
        return None
    return Protocol.model_validate({"name": template.name, "structures": tables})


def _is_selected(entry: Entry, template: Template) -> bool:
    return not entry.is_derived and template.entry_named(entry.parts[0], before=entry) is None
