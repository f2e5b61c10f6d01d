"""Names and text that a planning system accepts."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import count

from pydicom.charset import custom_encoders, default_encoding, python_encoding

MAX_NAME = 16  # Eclipse's limit for a structure's ID, and DICOM's for a structure set's label
KEPT_ENDING = 6  # of words that were run together, since the last one often names a side
SPACING = re.compile(r"[ _()\[\]]+")
PIECES = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|.")  # words, also in CamelCase, and all else singly


def printable(text: str) -> str:
    """Without control characters and the backslash, which separates values in DICOM."""
    composed = unicodedata.normalize("NFC", text).strip()
    return "".join(c if c.isprintable() and c != "\\" else "_" for c in composed)


def shortened(name: str, limit: int = MAX_NAME) -> str:
    """If it is too long, with its longest words cut short, so that sides, numbers and variants can still be told."""
    if len(name) <= limit:
        return name
    parts = []
    for part in PIECES.findall(SPACING.sub("_", name).strip("_") or name):
        parts += [part[:-KEPT_ENDING], part[-KEPT_ENDING:]] if len(part) > 2 * KEPT_ENDING else [part]
    words = [index for index, part in enumerate(parts) if part.isalpha()]
    for _ in range(sum(map(len, parts)) - limit if words else 0):
        longest = max(words, key=lambda index: len(parts[index]))
        if len(parts[longest]) == 1:
            break
        parts[longest] = parts[longest][:-1]
    name = "".join(parts)
    return name if len(name) <= limit else f"{name[: limit - KEPT_ENDING - 2]}..{name[-KEPT_ENDING:]}"


def roi_names(wanted: Sequence[str], taken: Iterable[str] = ()) -> list[str]:
    """Names of at most 16 characters that differ, whatever their case, from each other and from `taken`.

    A name that can stay as it is does so. The others are shortened, and numbered ``_2``, ``_3`` if they clash.
    """
    used = {name.strip().casefold() for name in taken}
    clean = [printable(name) or "ROI" for name in wanted]
    names = [""] * len(wanted)
    for index in sorted(range(len(wanted)), key=lambda i: shortened(clean[i]) != wanted[i]):
        if (name := shortened(clean[index])).casefold() not in used:
            names[index] = name
            used.add(name.casefold())
    for index in (index for index, name in enumerate(names) if not name):
        numbered = (shortened(clean[index], MAX_NAME - len(f"_{n}")) + f"_{n}" for n in count(2))
        names[index] = next(name for name in numbered if name.casefold() not in used)
        used.add(names[index].casefold())
    return names


def can_hold(character_set: str | Sequence[str] | None, text: str) -> bool:
    """Whether this Specific Character Set is one of DICOM's, and has every character of `text`."""
    terms = [character_set] if isinstance(character_set, str) else character_set or [""]
    if not all(term in python_encoding for term in terms):
        return False
    codecs = [python_encoding[term] for term in terms if python_encoding[term] != default_encoding]
    return all(c.isascii() or any(_encodes(c, codec) for codec in codecs) for c in set(text))


def description(note: str, character_set: str | Sequence[str] | None, max_bytes: int) -> str:
    """A note in the characters that a file can hold, cut to length. Its words matter more than its accents."""
    lines = [printable(line) for line in note.strip().splitlines()]
    plain = (c if can_hold(character_set, c) else _nearest_ascii(c) for c in "\r\n".join(lines))
    return "".join(plain).encode()[:max_bytes].decode(errors="ignore")


def _nearest_ascii(character: str) -> str:
    return unicodedata.normalize("NFKD", character).encode("ascii", "ignore").decode() or "?"


def _encodes(character: str, codec: str) -> bool:
    try:
        custom_encoders[codec](character) if codec in custom_encoders else character.encode(codec)
    except UnicodeError:
        return False
    return True
