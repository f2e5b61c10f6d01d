"""Turns a model folder into one file for the clinic."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from safetensors.torch import save

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import output_file
from nnunet_pelvic.inference.contour import Options, find_scans
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.proving import Check
from nnunet_pelvic.inference.readiness import can_be_compiled, compiled, dataset_scans
from nnunet_pelvic.model.card import model_card
from nnunet_pelvic.model.orientation import orientation_of
from nnunet_pelvic.model.package_file import Manifest, compiled_files, is_package, member, write_package
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.structures.template import Template

log = logging.getLogger(__name__)


def package(
    model: Path | str,
    output: Path | str,
    *,
    folds: Sequence[int | str] = (),
    int8: bool | None = None,
    scans: Path | str | None = None,
    template: Template | Path | str | None = None,
    orientation: str | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> Manifest:
    """Write the weights, plans, protocol, a model card and a compiled form for the CPU.

    Args:
        folds: The folds to package; by default, the finished ones that belong together.
        int8: Whether to try INT8, which is kept if it passes its check; by default where it gains much.
        scans: CTs to calibrate and check on, which need no contours. Without them, the check that the model has passed
            is kept, or else it is checked on its dataset in ``nnUNet_raw``. With neither, it takes no new short cut.
        template: For TotalSegmentator, what its classes are for.
        orientation: How the training images of another project's model were stored; needed if its reader ignores that.
        device: Where the exact contours of the check are computed.
        overwrite: Whether to replace an earlier package. No other file is ever replaced.
    """
    with output_file(output, is_package, inputs=[model], overwrite=overwrite) as partial:
        options = Options(device=device, orientation=orientation)
        loaded = load_model(model, folds=folds, template=template)
        loaded = replace(loaded, orientation=orientation_of(loaded, orientation))
        if can_be_compiled(loaded):
            loaded = _checked(loaded, scans, options, int8=int8)
        else:
            log.warning("OpenVINO is not installed, or the model is 2D, so the package will run through torch.")
        files = compiled_files(loaded)
        for name, stage in loaded.stages.items():
            for index, network in enumerate(stage.networks()):
                weights = {key: value.clone().contiguous() for key, value in network.state_dict().items()}
                files[member(name, index, "safetensors")] = save(weights)
        manifest = Manifest.of(loaded)
        write_package(partial, manifest, {"MODEL_CARD.md": model_card(loaded, manifest).encode(), **files})
    return manifest


def _checked(model: Model, scans: Path | str | None, options: Options, *, int8: bool | None) -> Model:
    if scans is not None:
        ready = compiled(model, Check([scan.ct for scan in find_scans(scans, options)], int8=int8), options)
        if ready.proof is None:
            raise InputError(f"No CT in {scans} can be contoured with {model.name}. Give CTs of its body site.")
        return ready
    is_int8 = any(stage.compiled and stage.compiled.precision == "int8" for stage in model.stages.values())
    own = dataset_scans(model)
    if model.proof and (int8 in (None, is_int8) or (int8 and not own)):
        return model
    if not own:
        log.warning("There are no CTs to check on, so the package takes no short cut. Give some with --scans.")
    return compiled(model, Check(own, force=True, int8=int8), options)
