"""The package format: a zip of JSON, safetensors and OpenVINO files, each with its checksum. It holds no pickle."""

import datetime
import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import contains
from nnunet_pelvic.model.calibration import Calibration
from nnunet_pelvic.model.compiled import CompiledEnsemble, is_available
from nnunet_pelvic.model.folds import Effort, choose_folds, usual_folds
from nnunet_pelvic.model.plans import refuse_newer
from nnunet_pelvic.model.profile import FORMAT_VERSION as PROFILE_VERSION
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.model.provenance import MANIFEST
from nnunet_pelvic.model.trained import Model, Stage, StageInfo
from nnunet_pelvic.model.weights import are_finite, joined_digest, network_digest
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.dataset_info import DatasetInfo

FORMAT_VERSION = 2
CHECKSUMS = "SHA256SUMS"
MAX_BYTES = 8 * 2**30


class Compilation(Table):
    """`int8_agreement` is each structure's DSC between INT8 and float, if INT8 was tried."""

    precision: Literal["float32", "int8"]
    int8_agreement: dict[str, float] | None = None


class Manifest(Table):
    """Stages are "coarse" and, with adaptive spatial resolution, "fine". The rest is as in `Model`."""

    format_version: Literal[2] = 2
    written_by: str
    dataset_json: dict[str, Any]
    stages: dict[str, StageInfo]
    compiled: dict[str, Compilation]
    profile: Profile
    island_gains: dict[str, float]
    notes: tuple[str, ...] = ()
    calibration: Calibration | None = None

    def __repr__(self) -> str:
        precisions = {name: compilation.precision for name, compilation in self.compiled.items()}
        return f"Manifest({self.stages['coarse'].plans.dataset_name}, compiled={precisions})"

    __str__ = __repr__


def member(stage: str, index: int, suffix: str) -> str:
    return f"{stage}/network_{index}.{suffix}"


# The manifest is the first file and is not compressed, so a package that was cut short is known too.
is_package = contains(f"{MANIFEST}{{", '"written_by": "nnunet-pelvic')


def write_package(path: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    files = {MANIFEST: manifest.model_dump_json(indent=1).encode(), **files}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
        archive.writestr(
            CHECKSUMS, "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in files.items())
        )


class _Archive:
    """A package whose every file matched its checksum when it was opened. Files are read when they are needed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self._open() as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                raise InputError(f"{path} unpacks to more than {MAX_BYTES >> 30} GB, which no model does.")
            self.date = datetime.date(*archive.getinfo(MANIFEST).date_time[:3])
            self.crcs = {}
            for line in archive.read(CHECKSUMS).decode().splitlines():
                checksum, _, name = line.partition("  ")
                with archive.open(name) as file:
                    if hashlib.file_digest(file, "sha256").hexdigest() != checksum:  # type: ignore[call-overload]
                        raise self._changed(name)
                self.crcs[name] = archive.getinfo(name).CRC

    def read(self, name: str) -> bytes:
        with self._open() as archive:
            if self.crcs.get(name) != archive.getinfo(name).CRC:
                raise self._changed(name)
            return archive.read(name)

    def require(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.crcs:
                raise InputError(f"{self.path} is damaged: it lacks {name}. Copy or package the model again.")

    def _changed(self, name: str) -> InputError:
        return InputError(f"{name} in {self.path} was changed after it was packaged. Copy or package the model again.")

    @contextmanager
    def _open(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except PermissionError as error:
            raise InputError(f"{self.path} may not be read by this user. Change its permissions.") from error
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError, OSError, RuntimeError) as error:
            raise InputError(
                f"{self.path} is damaged, or is not a package ({error}). Copy it again, or give a file from `package`."
            ) from error


def read_package(path: Path) -> Model:
    archive = _Archive(path)
    content = json.loads(archive.read(MANIFEST))
    refuse_newer(content, FORMAT_VERSION, path)
    refuse_newer(content["profile"], PROFILE_VERSION, path)
    info = DatasetInfo.from_dataset_json(content["dataset_json"], path)
    packed_folds = {name: stage["folds"] for name, stage in content["stages"].items()}
    for name, folds in packed_folds.items():
        suffixes = ("safetensors", "xml", "bin") if name in content["compiled"] else ("safetensors",)
        archive.require(member(name, index, suffix) for index in range(len(folds)) for suffix in suffixes)
    if content["format_version"] == 1:
        content = _from_format_1(content, archive, info)
    manifest = Manifest.model_validate(content)
    stages = {name: _stage(archive, manifest, name, folds) for name, folds in packed_folds.items()}
    return Model(
        manifest.dataset_json,
        stages["coarse"],
        stages.get("fine"),
        manifest.profile,
        manifest.island_gains,
        manifest.notes,
        manifest.calibration,
    )


def _from_format_1(content: dict[str, Any], archive: _Archive, info: DatasetInfo) -> dict[str, Any]:
    """It holds every fold that was finished, unchecked, and no identity. The day of packaging stands for its date."""
    from safetensors.numpy import load

    stages = {}
    notes: list[str] = []
    for name, stage in content["stages"].items():
        efforts = dict.fromkeys(stage["folds"], Effort(recipe_steps=0))  # nor does it say how they were trained
        folds, stage_notes = choose_folds(efforts, usual_folds(len(info.cases)))
        notes += [note for note in stage_notes if note not in notes]
        digests = []
        for fold in folds:
            weights = load(archive.read(member(name, stage["folds"].index(fold), "safetensors")))
            if not are_finite(weights):
                raise InputError(f"{archive.path} is damaged: some weights are not finite numbers. Train it again.")
            digests.append(network_digest(weights))
        stages[name] = stage | {"folds": folds, "digest": joined_digest(digests), "date": archive.date}
    return content | {"format_version": FORMAT_VERSION, "stages": stages, "notes": notes}


def _stage(archive: _Archive, manifest: Manifest, name: str, packed_folds: list[str]) -> Stage:
    info = manifest.stages[name]

    def files(suffix: str) -> Iterator[bytes]:
        return (archive.read(member(name, packed_folds.index(fold), suffix)) for fold in info.folds)

    def networks() -> list[Any]:
        from safetensors.torch import load

        from nnunet_pelvic.networks.build import build_networks

        architecture = info.configuration.architecture.to_dict()
        outputs = len(manifest.dataset_json["labels"]) - 1
        return build_networks(architecture, outputs, map(load, files("safetensors")), archive.path)

    def compiled() -> CompiledEnsemble:
        return CompiledEnsemble(list(zip(files("xml"), files("bin"), strict=True)))

    if name not in manifest.compiled or not is_available():
        return Stage(info, networks)
    return Stage(info, networks, compiled, manifest.compiled[name].precision)
