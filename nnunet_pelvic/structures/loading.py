"""Protocol files: the built-in ones, and a clinic's own."""

import tomllib
from collections.abc import Mapping
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec
from nnunet_pelvic.structures.recipe import Recipe, Refinement

MAX_BYTES = 256_000
_TABLES: dict[object, type[Table]] = {"structures": StructureSpec, "recipe": Recipe, "refine": Refinement}


def built_in_protocols() -> dict[str, Path]:
    """The files of the built-in protocols, by name."""
    folder = Path(str(files("nnunet_pelvic.plans")))
    return dict(sorted((path.stem, path) for path in folder.glob("*.toml")))


def protocol_file(name_or_path: str | Path) -> Path:
    """The file of a built-in protocol's name, or else the file at this path."""
    built_in = built_in_protocols()
    path = built_in.get(str(name_or_path).strip().lower()) or Path(name_or_path).expanduser()
    if not path.is_file():
        raise InputError(
            f"The protocol {str(name_or_path)!r} is neither a file nor built in. "
            f"Give a TOML file, or one of {', '.join(built_in)}."
        )
    return path


def protocol_text(name_or_path: str | Path) -> str:
    """A protocol's TOML, comments included."""
    path = protocol_file(name_or_path)
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than {MAX_BYTES // 1000} kB, so it is no protocol. Give a TOML file.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, which TOML must be. Save it with the encoding UTF-8.") from error


def load_protocol(name_or_path: str | Path | Protocol) -> Protocol:
    """A built-in protocol by its name, or the protocol in a TOML file. One that is loaded already passes through."""
    if isinstance(name_or_path, Protocol):
        return name_or_path
    path = protocol_file(name_or_path)
    try:
        data = tomllib.loads(protocol_text(name_or_path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Correct it; `nnunet-pelvic protocols pelvis` prints an example."
        ) from error
    try:
        return Protocol.model_validate({"name": path.stem[:64], **data})
    except ValidationError as error:
        # A list whose entries are all wrong is also reported as too short, which would only mislead.
        problems = [p for p in error.errors() if p["type"] != "too_short" or not p["input"]] or error.errors()
        causes = "; ".join(_describe(problem, data) for problem in problems[:5])
        raise InputError(f"{path} is not a valid protocol: {causes}. Correct the file.") from error


def _describe(problem: Mapping[str, Any], data: Mapping[str, Any]) -> str:
    """One of pydantic's errors, with the field named as the file names it."""
    place = problem["loc"]
    field = ".".join(step for step in place if isinstance(step, str))
    if len(place) > 1 and place[0] == "structures":
        entry = data["structures"][place[1]]
        name = f" ({entry['name']})" if isinstance(entry, dict) and "name" in entry else ""
        field = f"{place[2]} of " if len(place) > 2 else ""
        field += f"structure {place[1] + 1}{name}"
    if problem["type"] == "extra_forbidden":
        known = list((_TABLES[place[0]] if len(place) > 1 else Protocol).model_fields)
        close = get_close_matches(place[-1].lower(), known, 1)
        return f"{field} is no known key ({f'did you mean {close[0]}?' if close else 'known: ' + ', '.join(known)})"
    if problem["type"] == "missing":
        return f"{field} {'has too few values' if isinstance(place[-1], int) else 'is missing'}"
    cause = problem["msg"].removeprefix("Value error, ").replace("tuple", "list").replace("Tuple", "List")
    if problem["type"] != "value_error" and not isinstance(problem["input"], dict | list):
        cause += f", not {problem['input']!r:.80}"
    return f"{field}: {cause}" if field else cause
