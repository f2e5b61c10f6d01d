"""The training contours that the held-out folds contradict most. They are the cohort's likeliest label errors."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from nnunet_pelvic import paths
from nnunet_pelvic.files import new_file
from nnunet_pelvic.geometry.image_files import read_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.model.plans import read_json
from nnunet_pelvic.preprocessing import REFINE_FOLDER
from nnunet_pelvic.structures.codes import decode
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.tables import write_table

LISTED = 12
LEAST_CASES = 5  # of a structure, to tell its usual DSC
ERROR_FACTOR, LEAST_DROP = 1.5, 0.1  # how much worse than usual: as a factor of 1 - DSC, and in DSC
CONTEXT_MM = 30.0
WINDOW_HU = (-160, 240)
CONTOUR, PREDICTION = "#ffd60a", "#22d3ee"


@dataclass(frozen=True)
class Contradiction:
    """`case` is the pseudonym, which the dataset's key translates."""

    case: str
    structure: str
    dsc: float
    usual_dsc: float

    @property
    def error_factor(self) -> float:
        return (1 - self.dsc) / max(1 - self.usual_dsc, 0.01)


def contradictions(model: Path, info: DatasetInfo) -> dict[Contradiction, Path]:
    """The worst first, each with its fold's prediction."""
    refined = info.protocol.refine.structures if info.protocol.refine else ()
    stages = {stage: _scored_cases(stage) for stage in (model, model / REFINE_FOLDER)}
    found = {}
    for name in info.protocol.names:
        cases, key = stages[model / REFINE_FOLDER if name in refined else model], str(tuple(info.region(name)))
        scores = {file: metrics[key]["Dice"] for file, metrics in cases.items() if key in metrics}
        if len(scores) < LEAST_CASES:
            continue
        usual = float(np.nanmedian(list(scores.values())))
        for file, dsc in scores.items():
            entry = Contradiction(file.name.removesuffix(".nii.gz"), name, round(dsc, 3), round(usual, 3))
            if entry.error_factor >= ERROR_FACTOR and usual - dsc >= LEAST_DROP:
                found[entry] = file
    return dict(sorted(found.items(), key=lambda item: -item[0].error_factor))


def _scored_cases(stage: Path) -> dict[Path, dict]:
    return {
        summary.with_name(Path(case["prediction_file"]).name): case["metrics"]
        for summary in stage.glob("fold_[0-9]/validation/summary.json")
        for case in read_json(summary)["metric_per_case"]
    }


def write_label_check(model: Path, raw: Path, info: DatasetInfo, folder: Path) -> int:
    """Write ``contours.csv``, and ``worst.png`` for the first of them, if there are any. Returns how many.

    The picture shows patients, so `folder` must not lie in the model's, which gets shared.
    """
    found = contradictions(model, info)
    if not found:
        for name in ("contours.csv", "worst.png"):
            (folder / name).unlink(missing_ok=True)
        return 0
    from matplotlib.figure import Figure

    write_table(folder / "contours.csv", [asdict(entry) | {"format_version": 1} for entry in found], overwrite=True)
    shown = [entry for entry in found if found[entry].exists()][:LISTED]
    rows = max(-(-len(shown) // 2), 1)
    figure = Figure(figsize=(12, 0.4 + 2.8 * rows), dpi=90, layout="constrained")
    figure.suptitle("Yellow: the training contour. Blue: a fold that had not seen it.")
    for entry, panel in zip(shown, figure.subfigures(rows, 2, squeeze=False).flat, strict=False):
        ct = read_volume(raw / paths.image_file(entry.case))
        files = raw / paths.label_file(entry.case), found[entry]
        masks = [decode(read_volume(file), info)[entry.structure] for file in files]
        title = f"{entry.case}, {entry.structure}: DSC {entry.dsc:.2f}, usually {entry.usual_dsc:.2f}"
        panel.suptitle(title, parse_math=False)
        _draw(panel.subplots(1, 2), ct, *masks)
    with new_file(folder / "worst.png", overwrite=True) as partial:
        figure.savefig(partial)
    return len(found)


def _draw(views: np.ndarray, ct: Volume, contour: Mask, prediction: Mask) -> None:
    """The axial and the sagittal slice on which the two differ most."""
    box = Mask.union([contour, prediction]).padded_box(CONTEXT_MM)
    image, masks = ct.array[box], np.array([contour.within(box), prediction.within(box)])
    differing = masks[0] ^ masks[1]
    if not contour.empty:  # past an open end, a difference means nothing
        differing[~masks[0].any(axis=(1, 2))] = False
    for axes, axis, origin in zip(views, (0, 2), ("upper", "lower"), strict=True):
        shown = [other for other in range(3) if other != axis]
        index = differing.sum(axis=tuple(shown)).argmax()
        height, width = np.take(ct.grid.spacing, shown)
        axes.imshow(image.take(index, axis), cmap="gray", clim=WINDOW_HU, aspect=height / width, origin=origin)
        for plane, color in zip(masks.take(index, axis + 1), (CONTOUR, PREDICTION), strict=True):
            if plane.any() and min(plane.shape) > 1:
                axes.contour(plane, [0.5], colors=color, linewidths=1)
        axes.set_axis_off()
