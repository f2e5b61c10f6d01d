"""Turns a model folder into one file for the clinic."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.torch import save

from nnunet_pelvic import __version__, paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import output_file
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.grid import box_between
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.segment import Segmenter
from nnunet_pelvic.model.card import model_card
from nnunet_pelvic.model.compiled import is_available
from nnunet_pelvic.model.compiling import compile_stage
from nnunet_pelvic.model.package_file import Manifest, is_package, member, write_package
from nnunet_pelvic.model.trained import Model, Stage
from nnunet_pelvic.preprocessing import BODY_MARGIN_MM
from nnunet_pelvic.structures.codes import decode
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.protocol import Protocol
from nnunet_pelvic.work import track

log = logging.getLogger(__name__)

TILE_VOXELS = 8_000_000  # to calibrate on, and as many to check on, as far as whole tiles allow
MAX_CASES = 16


def package(
    model: Path | str,
    output: Path | str,
    *,
    folds: Sequence[int | str] = (),
    int8: bool = True,
    overwrite: bool = False,
) -> Manifest:
    """Write the weights, plans, protocol, a model card and a compiled form for the CPU.

    Args:
        folds: The folds to package; by default, the finished ones that belong together.
        int8: Whether to calibrate the compiled form on training cases from ``nnUNet_raw``, and check it against the
            float ensemble on others. It is float if that check fails, or if those cases are not there.
        overwrite: Whether to replace an earlier package. No other file is ever replaced.
    """
    with output_file(output, is_package, inputs=[model], overwrite=overwrite) as partial:
        loaded = load_model(model, folds=folds)
        if loaded.profile is None:
            raise InputError(f"{model} comes from one of nnU-Net's own trainers. `contour` takes that folder as it is.")
        if not is_available():
            log.warning("OpenVINO is not installed, so the package will run through torch.")
        files = {}
        compiled = {}
        for name, stage in loaded.stages.items():
            for index, network in enumerate(stage.networks()):
                weights = {key: value.clone().contiguous() for key, value in network.state_dict().items()}
                files[member(name, index, "safetensors")] = save(weights)
            if is_available():
                outputs = _outputs(loaded.protocol, name)
                calibration, check = _tiles(loaded, stage, list(outputs)) if int8 else ([], [])
                graphs, compiled[name] = compile_stage(stage, calibration, check, outputs)
                for index, (xml, numbers) in enumerate(graphs):
                    files[member(name, index, "xml")] = xml
                    files[member(name, index, "bin")] = numbers
        manifest = Manifest(
            written_by=f"nnunet-pelvic {__version__}",
            dataset_json=loaded.dataset_json,
            stages={name: stage.info for name, stage in loaded.stages.items()},
            compiled=compiled,
            profile=loaded.profile,
            island_gains=loaded.island_gains,
            calibration=loaded.calibration,
            notes=loaded.notes,
        )
        write_package(partial, manifest, {"MODEL_CARD.md": model_card(loaded, manifest).encode(), **files})
    return manifest


def _outputs(protocol: Protocol, stage: str) -> dict[str, int]:
    """The structures that a stage is there for, and their outputs."""
    everything = {name: output for output, name in enumerate(protocol.names)}
    refined = protocol.refine.structures if protocol.refine else ()
    if stage == "fine":
        return {name: output for name, output in everything.items() if name in refined}
    return {name: output for name, output in everything.items() if name not in refined} or everything


def _tiles(model: Model, stage: Stage, names: list[str]) -> tuple[list[NDArray], list[NDArray]]:
    """Tiles on each structure, to calibrate on and to check on; from different patients if there are several."""
    info = DatasetInfo.from_dataset_json(model.dataset_json)
    raw = paths.root("nnUNet_raw") / stage.info.plans.dataset_name
    if not (raw / "dataset.json").exists() or info.digest not in (raw / "dataset.json").read_text(encoding="utf-8"):
        log.warning("The model's training cases are not in %s, so INT8 cannot be calibrated.", raw)
        return [], []
    patch = np.take(stage.info.configuration.patch_size, stage.info.plans.transpose_backward)
    lacking = {name: set(names) & {*case.unknown, *case.absent} for name, case in info.cases.items()}
    cases = sorted(info.cases, key=lambda case: len(lacking[case]))
    count = int(np.clip(TILE_VOXELS // patch.prod() // math.ceil(len(names) / 3), 2, MAX_CASES))
    halves: tuple[list[NDArray], list[NDArray]] = [], []
    for turn, case in enumerate(track((cases * 2)[:count], "Reading training cases", count)):
        ct = read_volume(raw / "imagesTr" / f"{case}_0000.nii.gz")
        masks = decode(read_volume(raw / "labelsTr" / f"{case}.nii.gz"), info)
        image = Segmenter(model).prepare(stage, ct, body_mask(ct).padded_box(BODY_MARGIN_MM))
        padded = np.pad(image.array, [(0, missing) for missing in np.maximum(patch - image.grid.shape, 0)])
        starts: list[NDArray] = []
        for mask in (masks[name] for name in names if not masks[name].empty):
            voxels = np.argwhere(mask.voxels)
            at = image.grid.to_index(mask.grid.to_patient(voxels[len(voxels) // 2] + mask.start))
            if not any((np.abs(at - start - patch / 2) < 0.4 * patch).all() for start in starts):
                starts.append(np.clip(np.round(at - patch / 2), 0, padded.shape - patch))
        halves[turn % 2].extend(padded[box_between(start, start + patch)].copy() for start in starts)
    return halves
