"""Protocol files: the built-in ones, and a clinic's own."""

from importlib.resources import files
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.schema import read_toml, toml_text, validated
from nnunet_pelvic.structures.protocol import Protocol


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
    return toml_text(protocol_file(name_or_path))


def load_protocol(name_or_path: str | Path | Protocol) -> Protocol:
    """A built-in protocol by its name, or the protocol in a TOML file. One that is loaded already passes through."""
    if isinstance(name_or_path, Protocol):
        return name_or_path
    path = protocol_file(name_or_path)
    values = read_toml(path, "Correct it; `nnunet-pelvic protocols pelvis` prints an example.")
    return validated(Protocol, {"name": path.stem[:64], **values}, path, "protocol")
