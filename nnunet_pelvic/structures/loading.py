"""Protocol and template files: the built-in ones, and a clinic's own."""

from importlib.resources import files
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.schema import read_toml, validated
from nnunet_pelvic.structures.protocol import Protocol, StructureSpec
from nnunet_pelvic.structures.template import Entry, Template


def built_in_protocols() -> dict[str, Path]:
    """The files of the built-in protocols, by name."""
    return _built_in("")


def built_in_templates() -> dict[str, Path]:
    """The files of the built-in templates, by name."""
    return _built_in("templates")


def _built_in(subfolder: str) -> dict[str, Path]:
    folder = Path(str(files("nnunet_pelvic.plans")), subfolder)
    return dict(sorted((path.stem, path) for path in folder.glob("*.toml")))


def named_file(name_or_path: str | Path, built_in: dict[str, Path], what: str) -> Path:
    """The file of a built-in name, or else the file at this path."""
    path = built_in.get(str(name_or_path).strip().lower()) or Path(name_or_path).expanduser()
    if not path.is_file():
        raise InputError(
            f"The {what} {str(name_or_path)!r} is neither a file nor built in. "
            f"Give a TOML file, or one of {', '.join(built_in)}."
        )
    return path


def load_protocol(name_or_path: str | Path | Protocol) -> Protocol:
    """A built-in protocol by its name, or the protocol in a TOML file. One that is loaded already passes through."""
    if isinstance(name_or_path, Protocol):
        return name_or_path
    path = named_file(name_or_path, built_in_protocols(), "protocol")
    values = read_toml(path, "Correct it; `nnunet-pelvic protocols pelvis` prints an example.")
    return validated(Protocol, {"name": path.stem[:64], **values}, path, "protocol")


def load_template(name_or_path: str | Path | Template) -> Template:
    """A built-in template by its name, or the template in a TOML file. One that is loaded already passes through."""
    if isinstance(name_or_path, Template):
        return name_or_path
    path = named_file(name_or_path, built_in_templates(), "template")
    values = read_toml(path, "Correct it; `nnunet-pelvic protocols prostate-cancer` prints an example.")
    return validated(Template, {"name": path.stem[:64], **values}, path, "template")


def is_template(path: Path) -> bool:
    """Whether a TOML file has any key that templates have, and protocols lack."""
    values = read_toml(path)
    tables = values.get("structures")
    keys = {key for table in tables if isinstance(table, dict) for key in table} if isinstance(tables, list) else set()
    own = {field.alias or name for name, field in Entry.model_fields.items()} - StructureSpec.model_fields.keys()
    return "label" in values or not own.isdisjoint(keys)
