"""The base of every TOML table and stored record, the reading of a TOML file, and the wording of its errors."""

import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError

from nnunet_pelvic.errors import InputError

M = TypeVar("M", bound=BaseModel)

MAX_TOML_BYTES = 256_000
MOST_CAUSES = 5


class Table(BaseModel):
    """A TOML table. A misspelt key is an error, not a silent default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, str_strip_whitespace=True)


def toml_text(path: Path) -> str:
    """A user's TOML file as text, comments included."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Check the path.")
    if path.stat().st_size > MAX_TOML_BYTES:
        raise InputError(f"{path} is larger than {MAX_TOML_BYTES // 1000} kB, the limit here. Give a TOML file.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text, which TOML must be. Save it with the encoding UTF-8.") from error


def read_toml(path: Path, remedy: str = "Correct it.") -> dict[str, Any]:
    """A user's TOML file."""
    text = toml_text(path)
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else ""
        quoted = f", in {line!r:.100}" if line else ""  # which shows a character that only looks like a space
        raise InputError(f"{path} is not valid TOML: {error}{quoted}. {remedy}") from error


def validated(kind: type[M], values: Mapping[str, Any], file: Path | None = None, what: str = "settings file") -> M:
    """`values` as a `kind`, or an `InputError` that names each fault as the file names it.

    Validators get the file's folder as their context. `what` is the file's kind, such as "protocol".
    """
    try:
        return kind.model_validate(values, context=file and file.parent)
    except ValidationError as error:
        causes = describe(error, kind, values)
        if file is None:
            raise InputError(f"The settings cannot be used: {causes}.") from error
        raise InputError(f"{file} is not a valid {what}: {causes}. Correct the file.") from error


def describe(error: ValidationError, kind: type[BaseModel], values: object) -> str:
    """What is wrong with `values` as a `kind`, as part of a sentence."""
    problems = error.errors()
    # A list whose entries are all wrong is also reported as too short, which would only mislead.
    problems = [problem for problem in problems if problem["type"] != "too_short" or not problem["input"]] or problems
    causes: dict[str, str] = {}
    for problem in problems:
        field, table = _locate(problem["loc"], kind, values)
        causes[field] = _cause(problem, field, table)  # a union fails once for each member; the last is the widest
    return "; ".join(list(causes.values())[:MOST_CAUSES])


def _tables(annotation: object) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _tables(argument)


def _locate(place: Sequence[int | str], kind: type[BaseModel], values: Any) -> tuple[str, type[BaseModel]]:
    """A field's name for a message, such as "color of structure 2 (Rectum)", and the table that it lies in."""
    keys: list[str] = []
    entries: list[str] = []
    for step in place:
        if isinstance(step, int):
            values = values[step] if isinstance(values, list | tuple) and step < len(values) else None
            if isinstance(values, Mapping):
                name = f" ({values['name']!s:.64})" if "name" in values else ""
                entries.insert(0, f"{'.'.join(keys).removesuffix('s')} {step + 1}{name}")
                keys = []
        elif isinstance(values, Mapping):  # any other step is pydantic's name for a member of a union
            keys.append(step)
            values = values.get(step)
            field = _fields(kind).get(step)
            kind = next(_tables(field.annotation), kind) if field else kind
    return " of ".join(filter(None, [".".join(keys), *entries])), kind


def _fields(kind: type[BaseModel]) -> dict[str, Any]:
    return {field.alias or name: field for name, field in kind.model_fields.items()}


def _cause(problem: Mapping[str, Any], field: str, table: type[BaseModel]) -> str:
    last_step = problem["loc"][-1] if problem["loc"] else ""
    if problem["type"] == "extra_forbidden":
        known = list(_fields(table))
        close = get_close_matches(last_step.lower(), known, 1)
        return f"{field} is no known key ({f'did you mean {close[0]}?' if close else 'known: ' + ', '.join(known)})"
    if problem["type"] == "missing":
        return f"{field} {'has too few values' if isinstance(last_step, int) else 'is missing'}"
    cause = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        cause = "Input should be a table"
    if problem["type"] != "value_error":
        cause = cause.replace("tuple", "list").replace("Tuple", "List").replace("valid dictionary", "table")
        cause += "" if isinstance(problem["input"], dict | list) else f", not {problem['input']!r:.80}"
    return f"{field}: {cause}" if field else cause
