"""A first protocol, drafted from the ROI names of a cohort."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from nnunet_pelvic.structures.loading import built_in_protocols, load_protocol
from nnunet_pelvic.structures.names import could_be_organ, keys, organ_named, plain, spellings
from nnunet_pelvic.structures.protocol import MAX_NAMES, MAX_STRUCTURES, Protocol, StructureSpec

HEADING = (
    "# A draft from the names in an export. Check that each name means the same in every patient, and declare\n"
    "# open_ends wherever contouring stops although the organ goes on.\n"
)


def draft_protocol(patients: Mapping[str, int], total: int) -> tuple[Protocol, str] | None:
    """A protocol and its TOML text, from the number of patients that have each ROI name; None if no name can serve.

    Known organs get their TG-263 names. Other names are taken if half the patients have them and they do not look
    like a target or a variant of an organ; the rest are listed in comments.
    """
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for roi, count in sorted(patients.items()):
        organ = organ_named(roi)
        groups[organ.name if organ and not organ.same.isdisjoint(keys(roi)) else f"?{keys(roi)[-1]}"][roi] = count
    chosen = [key for key, rois in groups.items() if key[0] != "?" or _is_own_organ(rois, total)]
    if set(chosen) <= {"External"}:
        chosen = list(groups)
    known = {spec.name: spec for name in built_in_protocols() for spec in load_protocol(name).structures}

    tables: dict[str, dict[str, Any]] = {}
    taken: set[str] = set()
    for key in sorted(chosen, key=lambda key: (-groups[key].total(), key))[:MAX_STRUCTURES]:
        rois = [roi for roi, _ in groups[key].most_common(MAX_NAMES)]
        # "Bowel" beside "BowelLoops" may be two different things, so the second keeps its own name.
        name = rois[0] if key[0] == "?" or f"?{plain(key)}" in groups else key
        for short in (name[:16].strip(), f"{name[:12]}_{len(tables) + 1}"):
            table: dict[str, Any] = {"name": short, "aliases": [roi for roi in rois if roi != short]}
            if short in known:
                table |= known[short].model_dump(
                    include={"color", "fma", "open_ends", "outline"}, exclude_defaults=True, mode="json"
                )
            spelt = {spelling for text in (short, *rois) for spelling in spellings(text)}
            if taken.isdisjoint(spelt) and _is_valid(table):
                tables[key] = table
                taken |= spelt
                break
    names = {table["name"] for table in tables.values()}
    for table in tables.values():
        if (spec := known.get(table["name"])) and spec.union_of and names.issuperset(spec.union_of):
            table["union_of"] = list(spec.union_of)
    if all(table.get("outline") for table in tables.values()):
        return None

    text = f'{HEADING}format_version = 1\nname = "draft"\n'
    for key, table in tables.items():
        text += f"\n[[structures]]  # in {min(groups[key].total(), total)} of {total}\n{_toml(table)}"
    if unused := [(roi, count) for key, rois in groups.items() if key not in tables for roi, count in rois.items()]:
        text += "\n# Not used:\n" + "".join(f"#   {roi!r} in {count} of {total}\n" for roi, count in unused)
    return Protocol.model_validate({"name": "draft", "structures": list(tables.values())}), text + _seal(text)


def _seal(text: str) -> str:
    return f"\n# Checksum {zlib.crc32(text.encode()):08x}: once edited, this draft is never replaced.\n"


def is_untouched_draft(file: Path) -> bool:
    text = file.read_text("utf-8")
    body = text[: -len(_seal(""))]
    return not text or text == body + _seal(body)


def _is_own_organ(rois: Counter[str], total: int) -> bool:
    return 2 * rois.total() >= total and could_be_organ(next(iter(rois)))


def _is_valid(table: dict[str, Any]) -> bool:
    try:
        StructureSpec.model_validate(table)
    except ValidationError:
        return False
    return True


def _toml(table: dict[str, Any]) -> str:
    """One line for each key, lists too."""

    def value(item: object) -> str:
        return f"[{', '.join(map(value, item))}]" if isinstance(item, list) else tomli_w.dumps({"k": item})[4:-1]

    return "".join(f"{key} = {value(item)}\n" for key, item in table.items() if item)
