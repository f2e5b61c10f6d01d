"""The package format: a zip of JSON, safetensors and OpenVINO files, each with its checksum. It holds no pickle."""

import hashlib
import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.compiled import CompiledEnsemble, is_available
from nnunet_pelvic.model.profile import Profile
from nnunet_pelvic.model.trained import Model, Stage, StageInfo
from nnunet_pelvic.schema import Table

FORMAT_VERSION = 1
MANIFEST, CHECKSUMS = "manifest.json", "SHA256SUMS"
MAX_BYTES = 8 * 2**30


class Compilation(Table):
    """`int8_agreement` is each structure's DSC between INT8 and float, if INT8 was tried."""

    precision: Literal["float32", "int8"]
    int8_agreement: dict[str, float] | None = None


class Manifest(Table):
    """Stages are "coarse" and, with adaptive spatial resolution, "fine"."""

    format_version: Literal[1] = 1
    written_by: str
    dataset_json: dict[str, Any]
    stages: dict[Literal["coarse", "fine"], StageInfo]
    compiled: dict[str, Compilation]
    profile: Profile
    island_gains: dict[str, float]


def member(stage: str, index: int, suffix: str) -> str:
    return f"{stage}/network_{index}.{suffix}"


def write_package(path: Path, manifest: Manifest, files: Mapping[str, bytes]) -> None:
    files = {MANIFEST: manifest.model_dump_json(indent=1).encode(), **files}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
        archive.writestr(
            CHECKSUMS, "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in files.items())
        )


def read_package(path: Path) -> Model:
    """Every file is checked against its checksum when it is read; weights are read when they are first needed."""

    def read(name: str) -> bytes:
        try:
            with zipfile.ZipFile(path) as archive:
                if sum(entry.file_size for entry in archive.infolist()) > MAX_BYTES:
                    raise InputError(f"{path} unpacks to more than {MAX_BYTES >> 30} GB, which no model does.")
                content, listed = archive.read(name), archive.read(CHECKSUMS).decode().splitlines()
        except (zipfile.BadZipFile, zlib.error, KeyError, EOFError) as error:
            raise InputError(
                f"{path} is damaged, or is not a package ({error}). Give a file from `package`."
            ) from error
        if f"{hashlib.sha256(content).hexdigest()}  {name}" not in listed:
            raise InputError(f"{name} in {path} was changed after it was packaged. Copy or package the model again.")
        return content

    content = json.loads(read(MANIFEST))
    if content["format_version"] > FORMAT_VERSION:
        raise InputError(f"{path} has format {content['format_version']}, from a newer release. Upgrade nnunet-pelvic.")
    manifest = Manifest.model_validate(content)

    def stage(name: str, info: StageInfo) -> Stage:
        folds = range(len(info.folds))

        def networks() -> list[Any]:
            from safetensors.torch import load

            from nnunet_pelvic.networks.build import build_network

            architecture, outputs = info.configuration["architecture"], len(manifest.dataset_json["labels"]) - 1
            return [
                build_network(architecture, outputs, load(read(member(name, i, "safetensors"))), path) for i in folds
            ]

        def compiled() -> CompiledEnsemble:
            return CompiledEnsemble([(read(member(name, i, "xml")), read(member(name, i, "bin"))) for i in folds])

        return Stage(info, networks, compiled if name in manifest.compiled and is_available() else None)

    stages = {name: stage(name, info) for name, info in manifest.stages.items()}
    return Model(manifest.dataset_json, stages["coarse"], stages.get("fine"), manifest.profile, manifest.island_gains)
