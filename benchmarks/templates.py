"""Derived structures: twenty on a real pelvis beside SimpleITK, and their accuracy.

``python -m benchmarks DATA SCRATCH templates`` times them. ``python -m benchmarks.templates DATA`` compares them with
analytic surfaces, and with the margins that Eclipse and Pinnacle made in the real sets.
"""

import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import shapely
import SimpleITK as sitk
import tomli_w

from benchmarks import analytic
from benchmarks.timing import PROGRAM, Row, time_call, time_command
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.structure_set import read_structures
from nnunet_pelvic.geometry.contours import Contours, grid_of_contours
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.margins import with_margin
from nnunet_pelvic.geometry.solid import Solid
from nnunet_pelvic.structures.derivation import Sources, apply_template
from nnunet_pelvic.structures.template import Template

FEMURS = ["FemoreSinistro", "FemoreDestro"]
# Only what a distance map and Boolean operations can do too.
TWENTY = [
    {"name": "PTV", "from": ["Prostata"], "margin_mm": 7, "within": ["External"]},
    {"name": "PTV_Low", "from": ["Prostata"], "margin_mm": 10},
    {"name": "Ring", "from": ["PTV"], "margin_mm": 20, "within": ["External"], "minus": ["PTV"]},
    {"name": "Shell", "from": ["Prostata"], "margin_mm": 15, "wall_mm": 3},
    {"name": "Prostate_Core", "from": ["Prostata"], "margin_mm": -3},
    {"name": "Bladder_PRV03", "from": ["Vescica"], "margin_mm": 3, "within": ["External"]},
    {"name": "Bladder_PRV10", "from": ["Vescica"], "margin_mm": 10, "minus": ["PTV"]},
    {"name": "Bladder_Wall", "from": ["Vescica"], "wall_mm": 3},
    {"name": "Bladder_Core", "from": ["Vescica"], "margin_mm": -5},
    {"name": "Bladder-PTV", "from": ["Vescica"], "minus": ["PTV"]},
    {"name": "Rectum_PRV03", "from": ["Retto"], "margin_mm": 3, "within": ["External"]},
    {"name": "Rectum_PRV05", "from": ["Retto"], "margin_mm": 5},
    {"name": "Rectum_Wall", "from": ["Retto"], "wall_mm": 3},
    {"name": "Rectum-PTV", "from": ["Retto"], "minus": ["PTV_Low"]},
    {"name": "Overlap", "from": ["Retto"], "within": ["PTV_Low"]},
    {"name": "Femurs", "from": FEMURS},
    {"name": "Femurs_PRV05", "from": FEMURS, "margin_mm": 5},
    {"name": "Femur_L_Cortex", "from": FEMURS[:1], "wall_mm": 4},
    {"name": "Organs_PRV05", "from": ["Vescica", "Retto"], "margin_mm": 5, "within": ["External"], "minus": ["PTV"]},
    {"name": "Skin", "from": ["External"], "wall_mm": 3},
]


def run(data: Path, scratch: Path) -> list[Row]:
    patient = data / "pelvis-raystation-a"
    (case,) = find_cases(patient).cases
    grid, structures = case.grid(), case.structures()
    assert grid
    template = Template.model_validate({"structures": TWENTY})
    ours = time_call(lambda: apply_template(template, Sources(grid, patients=structures)), repeats=2)
    masks = {structure.name: structure.shape.on(grid).to_array() for structure in structures[5:11]}
    theirs = time_call(lambda: _with_simpleitk(template, masks, grid), repeats=1)
    (scratch / "twenty.toml").write_text(tomli_w.dumps({"structures": TWENTY}))
    whole = time_command(PROGRAM, "derive", patient, "-t", scratch / "twenty.toml", "-o", scratch / "derived.dcm")
    return [
        Row("Twenty derived structures on `pelvis-raystation-a`", ours, "SimpleITK's distance maps", theirs),
        Row("The same as a `derive` command", whole),
    ]


def _with_simpleitk(template: Template, masks: dict[str, np.ndarray], grid: Grid) -> None:
    """From ready masks to masks, with one map on the whole grid for each distinct source."""
    masks = dict(masks)
    maps: dict[tuple[str, ...], np.ndarray] = {}
    for entry in template.structures:
        mask = np.logical_or.reduce([masks[name] for name in entry.parts])
        if entry.margin_mm or entry.wall_mm:
            if entry.parts not in maps:
                image = sitk.GetImageFromArray(mask.view(np.uint8))
                image.SetSpacing(grid.spacing[::-1])
                distances = sitk.SignedMaurerDistanceMap(image, squaredDistance=False, useImageSpacing=True)
                maps[entry.parts] = sitk.GetArrayFromImage(distances)
            mask = maps[entry.parts] <= entry.margin_mm.left
            if entry.wall_mm:
                mask &= maps[entry.parts] > entry.margin_mm.left - entry.wall_mm
        for name in entry.within:
            mask &= masks[name]
        for name in entry.minus:
            mask &= ~masks[name]
        masks[entry.name] = mask


def analytic_table(trials: int = 10) -> None:
    worst: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for name, grid in analytic.GRIDS.items():
        random = np.random.default_rng(len(name) + grid.shape[1])
        for _ in range(trials):
            for job, solid, truth in analytic.random_jobs(random, grid):
                error = analytic.largest_error(solid.contours(), truth, grid)
                worst[job][name] = max(worst[job].get(name, 0), error)
    print(f"| Largest error (mm) | {' | '.join(analytic.GRIDS)} |\n|---|---|---|---|")
    for job, errors in worst.items():
        print(f"| {job} | {' | '.join(f'{error:.2f}' for error in errors.values())} |")


def _solids(file: Path) -> dict[str, Solid]:
    shapes = {s.name: s.shape for s in read_structures(file) if isinstance(s.shape, Contours)}
    grid = grid_of_contours(shapes.values(), 1.0)
    return {name: Solid.of(shape, grid) for name, shape in shapes.items()}


def _filled(solid: Solid) -> Solid:
    outlines = (shapely.get_exterior_ring(shapely.get_parts(region)) for region in solid.regions)
    return Solid(np.array([shapely.union_all(shapely.polygons(rings)) for rings in outlines]), solid.grid)


def _real_pairs(data: Path) -> Iterator[tuple[str, Solid, Solid]]:
    """The files do not say how a structure was made; each recipe is read off their overlays."""
    shapes = _solids(data / "eclipse-shapes/RS.GJS_Struct_Tests.Surrounding.dcm")
    shells, hollow = shapes["AdjacentShells"], shapes["Surrounds"]
    yield "Eclipse, `AdjacentShells`: a 5 mm wall of their outside", with_margin([_filled(shells)], 0, 5), shells
    yield (
        "Eclipse, the hole in `Surrounds`: `Embeds` + 5 mm",
        with_margin([shapes["Embeds"]], 5),
        _filled(hollow) - hollow,
    )
    breast = _solids(data / "eclipse-breast-dvh/rtss.dcm")
    block = with_margin([breast["Tumor Bed"]], 10) & with_margin([breast["Breast"]], -2)
    yield "Eclipse, `Tumor Bed Block`: `Tumor Bed` + 10 mm, within `Breast` - 2 mm", block, breast["Tumor Bed Block"]
    neck = _solids(next((data / "pinnacle-head-neck").glob("*991.1267.dcm")))
    buffer, ring = _filled(neck["buffer"] | neck["PTV3_6 Gy"]), neck["ring1"]
    yield "Pinnacle, all inside `buffer`: `PTV3_6 Gy` + 5 mm", with_margin([neck["PTV3_6 Gy"]], 5), buffer
    around = (with_margin([buffer], 10) & neck["ext"]) - buffer
    yield "Pinnacle, `ring1`: the 10 mm around that, within `ext`", around, ring


def real_table(data: Path) -> None:
    print("| Structure | Ours (cc) | Theirs (cc) | DSC | Slices, ours and theirs | Apart in plane (mm): median, 95% |")
    print("|---|---|---|---|---|---|")
    for name, ours, theirs in _real_pairs(data):
        dsc = 2 * (ours & theirs).volume_cc / (ours.volume_cc + theirs.volume_cc)
        apart = []
        for k in np.intersect1d(ours.slices, theirs.slices):
            points = shapely.get_coordinates(theirs.regions[k].boundary.segmentize(1))
            apart += shapely.distance(shapely.points(points), ours.regions[k].boundary).tolist()
        median, most = np.percentile(apart, [50, 95])
        volumes = f"{ours.volume_cc:.1f} | {theirs.volume_cc:.1f}"
        print(
            f"| {name} | {volumes} | {dsc:.3f} | {len(ours.slices)}, {len(theirs.slices)} | {median:.2f}, {most:.2f} |"
        )


if __name__ == "__main__":
    real_table(Path(sys.argv[1]))
    print()
    analytic_table()
