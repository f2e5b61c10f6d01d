"""Names: which ROIs mean the same when no protocol says so, and what pages call cases and models."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from nnunet_pelvic.case import Structure
from nnunet_pelvic.structures.names import keys, organ_named, plain


@lru_cache(maxsize=4096)
def meaning(name: str) -> str:
    """One key for all spellings of a name: ``LeftParotid``, ``Parotid-Lt`` and ``Parotid_L`` share theirs."""
    organ = organ_named(name)
    return organ.name if organ else keys(name)[-1] or name


@dataclass(frozen=True)
class Naming:
    """The user's instructions about ROI names.

    Attributes:
        suffixes: Endings that mark the ROIs of a model, such as ``_DL``. The reference is what has none of them.
        aliases: For an ROI name, the name to treat it as.
    """

    suffixes: Sequence[str] = ()
    aliases: Mapping[str, str] = field(default_factory=dict)

    def reference(self, structures: Iterable[Structure]) -> list[Structure]:
        endings = tuple(suffix.lower() for suffix in self.suffixes)
        return [self._renamed(s, _meant_name(s)) for s in structures if not s.name.lower().endswith(endings)]

    def prediction(self, structures: Sequence[Structure], suffix: str) -> list[Structure]:
        """The ROIs that end in `suffix`, without it. With no suffix, all; but only this program's if it drew any."""
        if suffix:
            marked = (s for s in structures if s.name.lower().endswith(suffix.lower()))
            return [self._renamed(s, s.name[: -len(suffix)].strip()) for s in marked]
        newest = {_meant_name(s): s for s in structures if s.ours}
        return [self._renamed(s, _meant_name(s)) for s in newest.values() or structures]

    def treated_as(self, name: str, written: str = "") -> str:
        """`name`, or the alias of it or of the ROI's name in its file."""
        spelt = {plain(name), plain(written or name)}
        return next((new for old, new in self.aliases.items() if plain(old) in spelt), name)

    def _renamed(self, structure: Structure, name: str) -> Structure:
        """Under `name` or its alias, with the name in its file as `original_name`."""
        return replace(structure, name=self.treated_as(name, structure.name), original_name=structure.name)


def _meant_name(structure: Structure) -> str:
    """``Bladder`` for the ``Bladder_2`` that was added to a set which had one."""
    return structure.original_name or structure.name


def by_meaning(structures: Iterable[Structure]) -> dict[str, list[Structure]]:
    groups = defaultdict(list)
    for structure in structures:
        groups[meaning(structure.name)].append(structure)
    return dict(groups)


def choose(candidates: Sequence[Structure], others: Collection[str]) -> list[Structure]:
    """Of ROIs with one meaning, the only one that has contours, or else those named exactly as one of `others`."""
    filled = [structure for structure in candidates if not structure.shape.empty]
    names = [structure.name for structure in filled]
    return filled if len(filled) < 2 else [s for s in filled if s.name in others and names.count(s.name) == 1]


def case_labels(cases: Sequence[str]) -> dict[str, str]:
    """Neutral labels for pages, since folder names are often patient IDs."""
    return {case: f"Case {number:0{len(str(len(cases)))}}" for number, case in enumerate(cases, 1)}


def model_labels(models: list[str], *, chosen: bool) -> dict[str, str]:
    """Neutral too, unless the user has `chosen` the names."""
    if chosen:
        return {model: model for model in models}
    if len(models) == 1:
        return {models[0]: "Prediction"}
    return {model: f"Model {chr(ord('A') + i) if i < 26 else i + 1}" for i, model in enumerate(models)}
