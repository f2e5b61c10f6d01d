"""How ROI names are spelt: case, punctuation, sides, and the names that clinics use for one organ."""

import re
import tomllib
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib.resources import files
from typing import Literal

from nnunet_pelvic.case import Sex

Side = Literal["left", "right"]

SIDE_WORDS: dict[Side, tuple[str, ...]] = {
    "left": (
        "l", "lt", "lft", "left", "li", "links", "linke", "linker", "linkes", "sin", "sx", "sn", "sinister", "sinistra",
        "sinistro", "gauche", "izq", "izquierda", "izquierdo", "esq", "esquerda", "esquerdo", "vanster", "venstre",
    ),
    "right": (
        "r", "rt", "rgt", "right", "re", "rechts", "rechte", "rechter", "rechtes", "dx", "dxt", "dex", "dexter",
        "dextra", "destra", "destro", "droit", "droite", "dcha", "dcho", "derecha", "derecho", "direita",
        "direito", "hoger", "høyre", "højre",
    ),
}  # fmt: skip
# These mean a side only after the name of an organ that is known to have one.
SIDE_LETTERS: dict[Side, tuple[str, ...]] = {"left": ("g",), "right": ("d", "dt", "des", "der")}
SIDE_SUFFIX: dict[Side, str] = {"left": "_L", "right": "_R"}
MEANINGFUL_MARKS = "~+"  # TG-263's partial structure, and a sum or margin
PLANNING_AID = re.compile("ring|shell|avoid")  # in the plain name of what is named after a target, and is none
WORD_BREAK = re.compile(r"[^\w~+]|_|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


def plain(name: str) -> str:
    """The name without case, accents, spaces and punctuation."""
    return "".join(c for c in unicodedata.normalize("NFKD", name).casefold() if c.isalnum() or c in MEANINGFUL_MARKS)


def words(name: str) -> list[str]:
    """The plain words of a name, which punctuation or a capital letter separates."""
    bare = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return [word for part in WORD_BREAK.split(bare) if (word := plain(part))]


def word_runs(name: str) -> list[str]:
    """Every run of neighbouring words, joined, from the longest to the shortest."""
    parts = words(name)[:12]
    return ["".join(parts[i : i + size]) for size in range(len(parts), 0, -1) for i in range(len(parts) - size + 1)]


def _split_side(name: str) -> tuple[str, Side] | None:
    """The plain name without its side, and the side, if exactly one word names a side."""
    parts = words(name)
    found = [(i, side) for i, word in enumerate(parts) for side in SIDE_WORDS if word in SIDE_WORDS[side]]
    if len(found) != 1 or len(parts) == 1:
        return None
    index, side = found[0]
    return "".join(parts[:index] + parts[index + 1 :]), side


def _with_side(stem: str, side: Side) -> set[str]:
    return {word + stem for word in SIDE_WORDS[side]} | {stem + word for word in SIDE_WORDS[side] + SIDE_LETTERS[side]}


def spellings(name: str) -> set[str]:
    """The plain name, and the same with its side written in every other way."""
    split = _split_side(name)
    return {plain(name)} | (_with_side(*split) if split else set())


def keys(name: str) -> tuple[str, ...]:
    """What to look a name up by among `spellings`; the second key serves a side in the middle of the name."""
    split = _split_side(name)
    return (plain(name), split[0] + split[1]) if split else (plain(name),)


@dataclass(frozen=True)
class Organ:
    """An organ of the built-in vocabulary.

    Attributes:
        name: Its TG-263 name, with the side if it has one.
        same: Plain spellings that mean it.
        near: Plain spellings that may mean it, or may not.
        sex: The one sex that has it, if only one does.
        serial: Whether an overdose to any short stretch of it makes it fail.
        elastic: Whether its sound volume varies manyfold, as with filling.
        irregular: Whether it branches or winds, so that its slices may change abruptly or lie in separate pieces.
        loops: Whether it is bowel drawn loop by loop, without the fat between.
        largest_cc: A volume that no sound contour of it reaches.
    """

    name: str
    side: Side | None
    same: frozenset[str]
    near: frozenset[str]
    sex: Sex | None = None
    serial: bool = False
    elastic: bool = False
    irregular: bool = False
    loops: bool = False
    largest_cc: float = float("inf")


@cache
def vocabulary() -> tuple[Organ, ...]:
    def spelt(names: list[str], side: Side | None) -> frozenset[str]:
        return frozenset(s for stem in map(plain, names) for s in (_with_side(stem, side) if side else [stem]))

    organs = []
    for name, entry in tomllib.loads((files(__package__) / "vocabulary.toml").read_text("utf-8")).items():
        sides: list[Side | None] = [*SIDE_SUFFIX] if entry.get("paired") else [None]
        traits = {key: value for key, value in entry.items() if key not in ("paired", "names", "near")}
        for side in sides:
            near = spelt(entry.get("near", []), side)
            same = spelt([name, *entry["names"]], side) - near
            sided_name = name + SIDE_SUFFIX[side] if side else name
            organs.append(Organ(sided_name, side, same, near, **traits))
    return tuple(organs)


@lru_cache(maxsize=4096)
def organ_named(name: str) -> Organ | None:
    """The organ of the vocabulary that a name means."""
    wanted = keys(name)
    return next((o for o in vocabulary() if not o.same.isdisjoint(wanted) or o.name.casefold() == wanted[0]), None)


def speaks_of_serial_organ(name: str) -> bool:
    """Whether a name is that of a serial organ, or of a variant of one, such as ``Cord_PRV`` or ``Midollo``."""
    if organ := organ_named(name):
        return organ.serial
    whole = keys(name)
    runs = [run for run in word_runs(name) if len(run) > 3]
    for organ in vocabulary():
        if organ.serial and not (organ.near.isdisjoint(whole) and organ.same.isdisjoint(runs)):
            return True
    return re.search("nerve|nrv|plexus|optic|spinalcord|brainstem|esophag", plain(name)) is not None


def side_of(name: str) -> Side | None:
    """The patient's side that a name speaks of."""
    if split := _split_side(name):
        return split[1]
    if organ := organ_named(name):
        return organ.side
    text = plain(name)
    for side, spelt in SIDE_WORDS.items():
        if any(len(word) > 3 and (text.startswith(word) or text.endswith(word)) for word in spelt):
            return side
    return None


def find_pairs(names: Sequence[str]) -> list[tuple[str, str]]:
    """The names that differ only in that the first says left where the second says right."""

    def stems(name: str, side: Side) -> set[str]:
        if organ := organ_named(name):
            return {organ.name.removesuffix(SIDE_SUFFIX[side])} if organ.side == side else set()
        text, marks = plain(name), SIDE_WORDS[side] + SIDE_LETTERS[side]
        return {text[: found.start()] + text[found.end() :] for mark in marks for found in re.finditer(mark, text)}

    rights = {stem: name for name in names for stem in stems(name, "right")}
    found = ((name, rights[stem]) for name in names for stem in sorted(stems(name, "left")) if stem in rights)
    return list(dict.fromkeys(pair for pair in found if pair[0] != pair[1]))


def could_be_organ(name: str) -> bool:
    """Whether it is a known organ, or else neither a target, a planning aid, the outline nor a variant of an organ."""
    if organ := organ_named(name):
        return organ.name != "External"
    variant = any(organ_named(run) for run in word_runs(name) if len(run) > 3)
    return not variant and not re.search(
        r"[cgip]tv|prv|couch|bolus|ring|dose|marker|wall|[~+]|^(z|x|opt(?!ic))", plain(name)
    )
