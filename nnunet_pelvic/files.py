"""Output that appears whole or not at all, and replaces nothing but this program's own earlier output.

What a user names is written through `output_file` or `output_folder`, entered before the work::

    REPORT = {"metrics.csv": has_columns("case", "dsc", "format_version"), "report.html": contains("...")}

    with output_folder(output, REPORT, inputs=[reference, *ratings], overwrite=overwrite) as partial:
        write_table(partial / "metrics.csv", score(reference))

`new_file` and `write_json` are for places that the program chooses: checkpoints, caches, and files in `partial`.
"""

import errno
import json
import os
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.scratch import PARTIAL_PREFIX, PRIVATE, SHARED, clear_dead, held_folder

Ours = Callable[[Path], bool]
"""Whether this command wrote the file, judging by its content. A file that it cannot read is not ours."""
Contents = Mapping[str, Ours]
"""Every file that a command may write in a folder, by its path or pattern there. Put first one that lists others."""
Inputs = Iterable[Path | str | None]

HEAD_BYTES = 2**16
CLAIM_ATTEMPTS = 5


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def contains(*texts: str) -> Ours:
    """Recognise a file by texts that all stand in its first 64 kB."""
    return lambda path: all(text.encode() in _head(path) for text in texts)


def has_columns(*columns: str) -> Ours:
    """Recognise a table by columns that are all in its first line."""
    return lambda path: set(columns) <= set(_head(path).decode(errors="replace").splitlines()[0].split(","))


def has_keys(*keys: str) -> Ours:
    """Recognise a JSON file by keys that are all at its top level."""
    return lambda path: set(keys) <= json.loads(path.read_bytes()).keys()


def beside(name: str, ours: Ours, *texts: str) -> Ours:
    """Recognise a file with only a faint mark, `texts`, by the file `name` that is always written next to it."""
    return lambda path: contains(*texts)(path) and ours(path.with_name(name))


def _is_ours(path: Path, ours: Ours) -> bool:
    try:
        return path.is_file() and ours(path)
    except Exception:  # a foreign file can fail a reader in any way
        return False


def _existing(inputs: Inputs) -> list[Path]:
    return [Path(path) for path in inputs if path is not None and Path(path).exists()]


def _taken(path: Path) -> InputError:
    return InputError(f"{path} already exists. Choose another output, or pass --overwrite to replace it.")


def _foreign(path: Path) -> InputError:
    return InputError(
        f"{path} already exists and is not this command's own output, so it is never replaced. "
        "Choose another output, or move that file away."
    )


def _is_input(path: Path) -> InputError:
    return InputError(f"{path} is one of the input files, which are never changed. Choose another output.")


def _require_replaceable(path: Path, ours: Ours, inputs: list[Path], overwrite: bool) -> None:
    if not path.exists():
        return
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of the file to write.")
    if any(path.samefile(source) for source in inputs):
        raise _is_input(path)
    if not _is_ours(path, ours):
        raise _foreign(path)
    if not overwrite:
        raise _taken(path)


def _earlier_output(folder: Path, contents: Contents, inputs: list[Path], overwrite: bool, shared: bool) -> list[Path]:
    """The files that an earlier run wrote in `folder`, once it is sure that they may go."""
    if not folder.exists():
        return []
    if not folder.is_dir():
        raise InputError(f"{folder} is a file. Give the name of a folder to write.")
    earlier = []
    for pattern, ours in contents.items():
        for path in sorted(folder.glob(pattern)):
            if "*" in pattern and not _is_ours(path, ours):
                continue  # it stays, unless a new file needs its very name
            _require_replaceable(path, ours, inputs, overwrite)
            earlier.append(path)
    if shared:
        return earlier
    require_free(folder, overwrite=overwrite)
    place = folder.resolve()
    for source in map(Path.resolve, inputs):
        holds_earlier = any(path.resolve().is_relative_to(source) for path in earlier)
        if holds_earlier and source.is_relative_to(place):
            raise InputError(f"{source} is an input, which is never changed. Choose another output.")
    return earlier


def require_free(path: Path, *, overwrite: bool = False) -> None:
    """Refuse a path that holds something. A folder is free if it holds nothing but unfinished work."""
    clear_dead(path)
    if overwrite or not path.exists():
        return
    if not path.is_dir() or any(not entry.name.startswith(PARTIAL_PREFIX) for entry in path.iterdir()):
        raise _taken(path)


@contextmanager
def _workplace(path: Path, parent: Path, purpose: str, mode: int = SHARED) -> Iterator[Path]:
    """A held folder in `parent`, for work on `path`. Folders made on the way to it go too, if they stay empty."""
    made = [folder for folder in (parent, *parent.parents) if not os.path.exists(folder)]  # noqa: PTH110
    try:
        with ExitStack() as stack:
            try:
                folder = stack.enter_context(held_folder(parent, purpose, mode=mode))
            except OSError as error:
                raise InputError(
                    f"{path} cannot be written: {error.strerror}. Choose a folder that you may write to."
                ) from error
            yield folder
    finally:
        with suppress(OSError):
            for empty in made:
                empty.rmdir()


@contextmanager
def exclusive(path: Path, mode: int = SHARED) -> Iterator[Path]:
    """Keep other commands from `path`, or refuse if one is at it or it cannot be written.

    Yields a hidden folder on the same disk, for work in progress. What killed runs left there is cleared.
    """
    place = path.resolve()
    parent, purpose = (place, ".") if os.path.isdir(place) else (place.parent, place.name)  # noqa: PTH112
    for _ in range(CLAIM_ATTEMPTS):
        with _workplace(path, parent, purpose, mode) as folder:
            claims = clear_dead(place.parent, place.name) + clear_dead(place, ".")
            if claims == [folder]:
                yield folder
                return
        time.sleep(random.uniform(0, 0.1))  # two that start together each see the other, and both step back
    raise InputError(f"Another command is writing {path}. Wait until it ends, or choose another output.")


def require_writable(folder: Path) -> None:
    """Refuse, before the work, a folder that cannot be made or written to. What killed runs left there is cleared."""
    if os.path.isfile(folder):  # noqa: PTH113
        raise InputError(f"{folder} is a file. Give the name of a folder to write.")
    with _workplace(folder, folder, "trial"):
        clear_dead(folder)


def _sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk. A network disk may report only here that it is full."""
    is_folder = path.is_dir()
    if is_folder and os.name == "nt":  # Windows cannot open one
        return
    with suppress(OSError) if is_folder else nullcontext():  # nor can every other file system
        handle = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    """Name the output in an error that names no file, as that of a full disk, or that names a hidden one."""
    try:
        yield
    except OSError as error:
        if error.errno and (error.filename is None or PARTIAL_PREFIX in str(error.filename)):
            error.filename = str(path)
        raise


@contextmanager
def saving(path: Path) -> Iterator[None]:
    """Around a library's own writer. On a full disk torch, blosc2, OpenVINO and NumPy all fail without saying why."""
    try:
        yield
    except (RuntimeError, OSError) as error:
        if isinstance(error, OSError) and error.errno:
            raise
        cause = str(error).strip().partition("\n")[0]
        raise OSError(errno.EIO, f"It could not be written ({cause})", str(path)) from error


def _publish_file(partial: Path, path: Path) -> None:
    _sync(partial)
    partial.replace(path)
    _sync(path.parent)


def _publish_folder(partial: Path, folder: Path, contents: Contents, earlier: list[Path]) -> None:
    """Take all earlier files out before any new one goes in, so that two runs never mix; undo it all on failure."""
    for path in (*partial.rglob("*"), partial):
        _sync(path)
    if not folder.exists():
        partial.rename(folder)
        _sync(folder.parent)
        return
    ordered = dict.fromkeys(path for pattern in (*contents, "**/*") for path in partial.glob(pattern))
    arrivals = [(path, folder / path.relative_to(partial)) for path in ordered if not path.is_dir()]
    for _, target in arrivals:
        if os.path.lexists(target) and not any(_is_same_entry(target, path) for path in earlier):
            raise _foreign(target)
    departures = [(path, partial.with_name(f"earlier-{n}")) for n, path in enumerate(dict.fromkeys(earlier))]
    with ExitStack() as undo:
        for source, target in departures[::-1] + arrivals:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()
    for parent in {target.parent for _, target in arrivals}:
        _sync(parent)
    for parent in {path.parent for path in earlier} - {folder}:
        with suppress(OSError):
            parent.rmdir()


def _is_same_entry(first: Path, second: Path) -> bool:
    """Names that differ only in case are one entry on some disks."""
    return first.name.casefold() == second.name.casefold() and os.path.samestat(first.lstat(), second.lstat())


@contextmanager
def output_file(path: Path | str, ours: Ours, *, inputs: Inputs, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch path with the same name, which becomes `path` if the block succeeds. Enter it before the work.

    Args:
        ours: What `overwrite` may replace.
        inputs: Every file that the command reads. None of them is replaced.
    """
    path, sources = Path(path), _existing(inputs)
    if os.path.isdir(path) or os.path.exists(path) != os.path.isfile(path):  # noqa: PTH110, PTH112, PTH113
        _require_replaceable(path, ours, sources, overwrite)  # nothing is made beside a device such as /dev/null
    with exclusive(path) as workplace, _writing(path):
        _require_replaceable(path, ours, sources, overwrite)
        yield workplace / path.name
        _require_replaceable(path, ours, sources, overwrite)
        _publish_file(workplace / path.name, path.resolve())


@contextmanager
def output_folder(
    path: Path | str, contents: Contents, *, inputs: Inputs, overwrite: bool, shared: bool = False
) -> Iterator[Path]:
    """Yield a scratch folder whose files appear in `path` if the block succeeds. Enter it before the work.

    With `overwrite`, every file of the earlier output goes, and all others stay.

    Args:
        inputs: Every file and folder that the command reads. None of them is replaced.
        shared: Whether `path` may hold other files, such as the inputs, without `overwrite`.
    """
    path, sources = Path(path), _existing(inputs)
    with exclusive(path) as workplace, _writing(path):
        _earlier_output(path, contents, sources, overwrite, shared)
        partial = workplace / "new"
        partial.mkdir()
        yield partial
        _publish_folder(partial, path, contents, _earlier_output(path, contents, sources, overwrite, shared))


def check_folder(path: Path, contents: Contents, *, inputs: Inputs, overwrite: bool) -> None:
    """Refuse now what `output_folder` would refuse, where it cannot be entered before the work."""
    with exclusive(path):
        _earlier_output(path, contents, _existing(inputs), overwrite, shared=False)


@contextmanager
def private_file(path: Path) -> Iterator[Path]:
    """As `output_file`, for a key: only its owner can ever read it, and one with other content is never replaced."""
    with exclusive(path, PRIVATE) as workplace, _writing(path):
        partial = workplace / path.name
        yield partial
        partial.chmod(0o600)
        if path.exists() and path.read_bytes() != partial.read_bytes():
            raise InputError(f"{path} already exists, and a key is never replaced. Choose another output.")
        _publish_file(partial, path)


_cleared: set[Path] = set()


@contextmanager
def new_file(path: Path, *, overwrite: bool = False) -> Iterator[Path]:
    """Yield a scratch path with the same name, which becomes `path` if the block succeeds. Not for a user's path."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of the file to write.")
    require_free(path, overwrite=overwrite)
    if path.parent not in _cleared:
        _cleared.add(path.parent)
        clear_dead(path.parent)
    if not path.parent.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        _sync(path.parent.parent)
    with held_folder(path.parent, "file") as workplace, _writing(path), saving(path):
        yield workplace / path.name
        _publish_file(workplace / path.name, path)


def new_folder(path: Path) -> AbstractContextManager[Path]:
    """As `output_folder`, for a folder that holds nothing yet."""
    return output_folder(path, {}, inputs=(), overwrite=False)


def write_json(path: Path, content: object) -> None:
    """Replace a file of our own in one step."""
    with new_file(path, overwrite=True) as partial:
        partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
