"""The package format: a zip of JSON, safetensors and OpenVINO files, each with its checksum. It holds no pickle."""

import datetime
import hashlib
import json
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self

from nnunet_pelvic import __version__
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import contains
from nnunet_pelvic.model.calibration import Calibration
from nnunet_pelvic.model.compiled import Graph
from nnunet_pelvic.model.folds import Effort, choose_folds, usual_folds
from nnunet_pelvic.model.plans import refuse_newer
from nnunet_pelvic.model.profile import FORMAT_VERSION as PROFILE_VERSION
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.model.provenance import MANIFEST
from nnunet_pelvic.model.short_cuts import Precision, Proof, ShortCuts
from nnunet_pelvic.model.trained import Compiled, Model, Stage, StageInfo
from nnunet_pelvic.model.weights import are_finite, joined_digest, network_digest
from nnunet_pelvic.schema import Table
from nnunet_pelvic.structures.dataset_info import KEY, DatasetInfo

FORMAT_VERSION = 3
CHECKSUMS = "SHA256SUMS"
MAX_BYTES = 8 * 2**30


class Compilation(Table):
    """`int8_agreement` is each structure's DSC between INT8 and float, as packages before format 3 record it."""

    precision: Precision
    int8_agreement: dict[str, float] | None = None


class Manifest(Table):
    """Stages are "coarse", "fine" with adaptive spatial resolution, and TotalSegmentator's. The rest is as in `Model`.

    Attributes:
        fingerprint: In the compiled form of a model folder, which holds no other weights, that of the folder.
    """

    format_version: Literal[3] = 3
    written_by: str
    dataset_json: dict[str, Any]
    stages: dict[str, StageInfo]
    compiled: dict[str, Compilation]
    profile: Profile | None
    island_gains: dict[str, float]
    notes: tuple[str, ...] = ()
    calibration: Calibration | None = None
    orientation: str | None = None
    short_cuts: ShortCuts | None = None
    proof: Proof | None = None
    fingerprint: str | None = None

    @classmethod
    def of(cls, model: Model) -> Self:
        stages = model.stages.items()
        return cls(
            written_by=f"nnunet-pelvic {__version__}",
            dataset_json=model.dataset_json,
            stages={name: stage.info for name, stage in stages},
            compiled={
                name: Compilation(precision=stage.compiled.precision) for name, stage in stages if stage.compiled
            },
            profile=model.profile,
            island_gains=model.island_gains,
            notes=model.notes,
            calibration=model.calibration,
            orientation=model.orientation,
            short_cuts=model.checked_short_cuts,
            proof=model.proof,
        )

    def __repr__(self) -> str:
        precisions = {name: compilation.precision for name, compilation in self.compiled.items()}
        return f"Manifest({self.stages['coarse'].plans.dataset_name}, compiled={precisions})"

    __str__ = __repr__


def member(stage: str, index: int, suffix: str) -> str:
    return f"{stage}/network_{index}.{suffix}"


def compiled_files(model: Model) -> dict[str, bytes]:
    files = {}
    for name, stage in model.stages.items():
        if stage.compiled is None:
            continue
        for index in range(len(stage.info.folds)):
            xml, weights = stage.compiled.graph(index)
            files[member(name, index, "xml")] = xml
            files[member(name, index, "bin")] = weights
    return files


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


def read_package(path: Path, source: Callable[[], Model] | None = None) -> Model:
    """`source` opens the folder that a compiled form was made from, if its torch networks are needed."""
    archive = _Archive(path)
    content = json.loads(archive.read(MANIFEST))
    refuse_newer(content, FORMAT_VERSION, path)
    refuse_newer(content["profile"] or {}, PROFILE_VERSION, path)
    if content.get("fingerprint") and source is None:
        raise InputError(f"{path} is only the compiled part of a model. Give the model's folder, or its `package`.")
    info = DatasetInfo.from_dataset_json(content["dataset_json"], path) if KEY in content["dataset_json"] else None
    packed_folds = {name: stage["folds"] for name, stage in content["stages"].items()}
    for name, folds in packed_folds.items():
        suffixes = [*(() if source else ["safetensors"]), *(["xml", "bin"] if name in content["compiled"] else ())]
        archive.require(member(name, index, suffix) for index in range(len(folds)) for suffix in suffixes)
    if content["format_version"] == 1 and info:
        content = _from_format_1(content, archive, info)
    manifest = Manifest.model_validate(content | {"format_version": FORMAT_VERSION})
    stages = {name: _stage(archive, manifest, name, folds, source) for name, folds in packed_folds.items()}
    model = Model(
        manifest.dataset_json,
        stages["coarse"],
        profile=manifest.profile,
        island_gains=manifest.island_gains,
        notes=manifest.notes,
        calibration=manifest.calibration,
        orientation=manifest.orientation,
        checked_short_cuts=manifest.short_cuts,
        proof=manifest.proof,
    )
    return model.with_stages(stages)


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
    return content | {"stages": stages, "notes": notes}


def _stage(
    archive: _Archive, manifest: Manifest, name: str, packed_folds: list[str], source: Callable[[], Model] | None
) -> Stage:
    info = manifest.stages[name]

    def read(index: int, suffix: str) -> bytes:
        return archive.read(member(name, packed_folds.index(info.folds[index]), suffix))

    def networks() -> list[Any]:
        if source:
            return source().stages[name].networks()
        from safetensors.torch import load

        from nnunet_pelvic.model.building import networks_of

        folds = (load(read(index, "safetensors")) for index in range(len(info.folds)))
        return networks_of(info, manifest.dataset_json, folds, archive.path)

    def graph(index: int) -> Graph:
        return read(index, "xml"), read(index, "bin")

    compilation = manifest.compiled.get(name)
    return Stage(info, networks, Compiled(graph, compilation.precision) if compilation else None)
