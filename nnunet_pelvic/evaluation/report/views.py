"""One case's contours on axial and sagittal slices."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from numpy.typing import NDArray

from nnunet_pelvic.evaluation.report.charts import INK, address, legend, line, new_figure
from nnunet_pelvic.geometry.volume import AIR_HU, Mask, Volume

MARGIN_MM = 30
WINDOW_HU = (-250, 500)
Layers = Mapping[str, tuple[Mask, Mask]]  # reference and prediction, by structure; one of them may be empty


def _profile(mask: Mask, axis: int) -> NDArray:
    """Voxels in each of the grid's slices along an axis."""
    counts = np.zeros(mask.grid.shape[axis])
    counts[mask.box[axis]] = np.count_nonzero(mask.voxels, axis=tuple({0, 1, 2} - {axis}))
    return counts


def _fullest(masks: Sequence[Mask], axis: int) -> int:
    """The slice that shows the most structures well."""
    return int(np.argmax(sum(np.sqrt((counts := _profile(mask, axis)) / counts.max()) for mask in masks)))


def _most_different(reference: Mask, prediction: Mask) -> int:
    """Of the reference's slices, since a difference past its open end is no fault."""
    if reference.empty:
        return _fullest([prediction], 0)
    both = Mask.union([reference, prediction])
    different = Mask(reference.within(both.box) ^ prediction.within(both.box), both.grid, both.start)
    contoured = _profile(reference, 0)
    return int(np.argmax(_profile(different, 0) * (contoured > 0) + 1e-6 * contoured))


def case_views(
    ct: Volume | None, layers: Layers, weakest: str, colors: Mapping[str, str], name: Callable[[str], str]
) -> str:
    """The fullest axial slice, the one where the `weakest` structure differs most, and the fullest sagittal one."""
    grid = layers[weakest][0].grid.even()
    layers = {key: (reference.on(grid), prediction.on(grid)) for key, (reference, prediction) in layers.items()}
    layers = {key: pair for key, pair in layers.items() if not (pair[0].empty and pair[1].empty)}
    shown = [prediction if reference.empty else reference for reference, prediction in layers.values()]
    box = Mask.union([mask for pair in layers.values() for mask in pair]).padded_box(MARGIN_MM)
    pixels = ct.on(grid.crop(box), outside=AIR_HU).array if ct else np.full(grid.crop(box).shape, AIR_HU, np.int16)
    views = [(0, _fullest(shown, 0), "Axial"), (2, _fullest(shown, 2), "Sagittal")]
    worst = _most_different(*layers[weakest]) if weakest in layers else views[0][1]
    if worst != views[0][1]:
        views.insert(1, (0, worst, f"Axial, at {name(weakest)}"))

    depth, height, width = np.multiply(pixels.shape, grid.spacing)
    ratios = [width / height if axis == 0 else height / depth for axis, _, _ in views]
    figure = new_figure(min(6.9 / sum(ratios), 2.9) + 0.35 + 0.17 * -(-(len(layers) + 2) // 5))
    for panel, (axis, index, title) in zip(figure.subplots(1, len(views), width_ratios=ratios), views, strict=True):
        a, b, c = (slice(index, index + 1) if i == axis else part for i, part in enumerate(box))
        origin = "lower" if axis else "upper"
        aspect = grid.spacing[0] / grid.spacing[1] if axis else grid.spacing[1] / grid.spacing[2]
        plane = pixels.take(index - box[axis].start, axis)
        panel.imshow(plane, "gray", vmin=WINDOW_HU[0], vmax=WINDOW_HU[1], origin=origin, interpolation="bilinear")
        planes = {key: [mask.within((a, b, c)).squeeze(axis) for mask in pair] for key, pair in layers.items()}
        for key in sorted(planes, key=lambda key: -np.count_nonzero(planes[key])):  # the smaller ones on top
            reference, prediction = planes[key]
            _draw(panel, reference, prediction, colors[key])
        left, right = ("A", "P") if axis else ("R", "L")
        for x, letter in ((0.04, left), (0.96, right)):
            panel.text(x, 0.5, letter, color="white", ha="center", va="center", transform=panel.transAxes)
        rows = (-0.5, len(plane) - 0.5)
        panel.set(title=title, aspect=aspect, xlim=(-0.5, plane.shape[1] - 0.5), ylim=rows if axis else rows[::-1])
        panel.set_axis_off()
    shaded = line(f"{INK}55")
    shaded.set_linewidth(6)
    entries = [(name(key), line(colors[key])) for key in layers]
    legend(figure, [*entries, ("Reference", shaded), ("Prediction", line(INK))])
    return address(figure)


def _draw(panel: Axes, reference: NDArray, prediction: NDArray, color: str) -> None:
    for plane, shaded in ((reference, True), (prediction, False)):
        if not plane.any():
            continue
        field = np.arange(-1, plane.shape[1] + 1), np.arange(-1, plane.shape[0] + 1), np.pad(plane, 1).astype(float)
        if shaded:
            panel.contourf(*field, [0.5, 1.5], colors=[to_rgba(color, 0.42)])
        else:
            panel.contour(*field, [0.5], colors=[color], linewidths=1.1)
