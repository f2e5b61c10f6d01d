"""Synthetic patients, for the demo and for tests. They look plausible, and are far easier than real ones."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import distance_transform_edt, gaussian_filter
from scipy.special import ndtri

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import Box, Grid, Triple, bounding_box, box_between, shape3, triple
from nnunet_pelvic.geometry.volume import AIR_HU, Mask, Volume
from nnunet_pelvic.phantoms.abdomen import ABDOMEN
from nnunet_pelvic.phantoms.head_neck import HEAD_NECK
from nnunet_pelvic.phantoms.parts import Part, Site, Tissue
from nnunet_pelvic.phantoms.pelvis import MALE_PELVIS, PELVIS
from nnunet_pelvic.phantoms.shapes import Coil, Primitive

SITES = {"pelvis": PELVIS, "male-pelvis": MALE_PELVIS, "head-neck": HEAD_NECK, "abdomen": ABDOMEN}
KINDS = {"Body": "EXTERNAL", "PTV": "PTV"}
ABOVE_TARGET_MM = 20
DOSE_SPACING_MM = 5
TEXTURE_MM = 7
FAR_OUTSIDE_MM = -99


def phantom(site: str, seed: int, *, spacing_mm: Triple = (3.0, 2.5, 2.5)) -> Case:
    """A patient with a CT, masks on the CT's grid, and a dose on a coarser one.

    Args:
        site: One of `SITES`.
        seed: Picks the patient, whose anatomy is the same at any spacing.
        spacing_mm: Between slices, rows and columns.
    """
    if site not in SITES:
        raise InputError(f"There is no phantom of {site!r}. Choose one of {', '.join(SITES)}.")
    anatomy, rng = SITES[site], np.random.default_rng([seed, list(SITES).index(site)])
    scan = _Scan(anatomy, _grid(anatomy, spacing_mm), rng)
    for part in anatomy.parts:
        scan.paint(part)
    masks = scan.masks()
    box, depth = scan.depth(anatomy.target, rng.uniform(-1, 1, 3) * (3, 3, 8), rng.uniform(-2, 2))
    masks["PTV"] = Mask.from_array((depth > 0) & scan.regions["Body"].within(box), scan.grid, [s.start for s in box])
    for name, members in anatomy.unions.items():
        masks[name] = Mask.union([masks[member] for member in members])
    stop = masks["PTV"].box[0].stop + round(ABOVE_TARGET_MM / spacing_mm[0])
    for name in anatomy.open_top:
        masks[name] = Mask.from_array(masks[name].to_array()[:stop], scan.grid)
    structures = tuple(Structure(name, mask, kind=KINDS.get(name, "ORGAN")) for name, mask in masks.items())
    dose = _dose(masks["PTV"], masks["Body"], anatomy.dose_gy)
    return Case(f"{site}-{seed:03d}", scan.ct(), structures, dose)


def _grid(site: Site, spacing_mm: Triple) -> Grid:
    length, width = site.field_mm
    shape = np.round(np.divide((length, width, width), spacing_mm))
    return Grid(shape3(shape), triple(spacing_mm), triple((-(shape - 1) / 2 * spacing_mm)[::-1]))


class _Scan:
    """One patient's build and pose, and the image as it is painted."""

    def __init__(self, site: Site, grid: Grid, rng: np.random.Generator) -> None:
        self.site, self.grid, self.rng = site, grid, rng
        size = site.size * rng.uniform(0.96, 1.03) * rng.uniform(0.96, 1.04, 3)
        centre = site.centre + rng.uniform(-1, 1, 3) * (4, 6, 5)
        along = [(np.arange(n) - (n - 1) / 2) * step for n, step in zip(grid.shape, grid.spacing, strict=True)][::-1]
        x, y, z = (at / scale + middle for at, scale, middle in zip(along, size, centre, strict=True))
        # Each slice is shifted a little, so that no two patients are bent alike.
        sway = [3 * np.sin(z / rng.uniform(50, 110) + rng.uniform(0, 2 * np.pi))[:, None, None] for _ in "xy"]
        self.x, self.y = (x + sway[0]).astype(np.float32), (y[:, None] + sway[1]).astype(np.float32)
        self.z = z[:, None, None].astype(np.float32)
        self.lines = z, y, x
        self.blur_mm = float(np.mean(grid.spacing[1:]))
        coarse = _grid(site, (TEXTURE_MM,) * 3)
        texture = Volume(rng.standard_normal(coarse.shape, np.float32), coarse).on(grid).array
        self.texture = texture / texture.std()
        self.hu = np.empty(grid.shape, np.float32)
        self.labels = np.zeros(grid.shape, np.uint8)
        self.numbers = {"": 0}
        self.regions: dict[str, Mask] = {}
        behind = (y - site.back)[:, None]
        couch = (behind > 0) & (behind < 24) & (np.abs(x - centre[0]) < 0.48 * np.ptp(x))
        self.hu[:] = np.where(couch, np.where(np.abs(behind - 12) > 8, 150, -900), AIR_HU)  # foam in a shell
        self.clear_of_couch = behind < -1

    def depth(self, solids: Iterable[Primitive], shift: NDArray, swell: float, side: int = 1) -> tuple[Box, NDArray]:
        """How deep each voxel of a box lies in the solids, which are mirrored if `side` is -1."""
        whole = np.full(self.grid.shape, FAR_OUTSIDE_MM, np.float32)
        margin = max(swell, 0) + self.blur_mm + 3
        dx, dy, dz = shift.tolist()
        for solid in solids:
            low, high = np.sort((np.array(solid.bounds()) + shift) * (side, 1, 1), axis=0)[:, ::-1]
            ends = [at.searchsorted((a - margin, b + margin)) for at, a, b in zip(self.lines, low, high, strict=True)]
            k, j, i = box = box_between(*np.transpose(ends))
            depth = solid.depth(side * self.x[k, :, i] - dx, self.y[k, j] - dy, self.z[k] - dz)
            np.maximum(whole[box], depth, out=whole[box])
        box = bounding_box(whole > -swell - self.blur_mm)
        return box, whole[box] + swell

    def paint(self, part: Part) -> None:
        rng = self.rng
        solids = [s for solid in part.solids for s in (solid.rods(rng) if isinstance(solid, Coil) else [solid])]
        swell, tint, gas = part.swells * rng.uniform(-1, 1), rng.uniform(-4, 4), rng.uniform(0.3, 1.7)
        for letter, side in (("L", 1), ("R", -1))[: 1 + part.paired]:
            box, depth = self.depth(solids, part.moves * rng.uniform(-1, 1, 3), swell, side)
            allowed = self.regions[part.inside].within(box) if self.regions else self.clear_of_couch[box[1]]
            depth = np.where(allowed, depth, FAR_OUTSIDE_MM)
            inside = self._look(part.tissue, depth, self.texture[box], gas) + tint
            self.hu[box] += self._share(depth) * (inside - self.hu[box])
            name = part.name.format(letter)
            self.labels[box][depth > 0] = self.numbers.setdefault(name, len(self.numbers))
            self.regions[name] = Mask.from_array(depth > 0, self.grid, [s.start for s in box])

    def _share(self, depth: NDArray) -> NDArray:
        """The part of each voxel that lies below a surface."""
        return (0.5 + depth / self.blur_mm).clip(0, 1)

    def _look(self, tissue: Tissue, depth: NDArray, texture: NDArray, gas: float) -> NDArray:
        hu = tissue.hu + tissue.mottle * texture
        if tissue.gas:
            hu[texture > -ndtri(tissue.gas * gas)] = AIR_HU
        if tissue.wall:
            wall_hu, thickness = tissue.wall
            hu = wall_hu + self._share(depth - thickness) * (hu - wall_hu)
        return hu

    def masks(self) -> dict[str, Mask]:
        visible = {name: Mask.from_array(self.labels == n, self.grid) for name, n in self.numbers.items() if name}
        return visible | {"Body": self.regions["Body"]}

    def ct(self) -> Volume:
        noise = self.rng.uniform(5, 12) * self.rng.standard_normal(self.grid.shape, np.float32)
        return Volume((self.hu + noise).clip(-1024, 3071).round().astype(np.int16), self.grid)


def _dose(target: Mask, body: Mask, prescription_gy: float) -> Volume:
    """An arc's dose: flat in the target, with a slow fall-off in its slices and a fast one beyond them."""
    grid = target.grid.with_shape(np.round(np.multiply(target.grid.shape, target.grid.spacing) / DOSE_SPACING_MM))
    away = distance_transform_edt(~target.on(grid).to_array(), np.multiply(grid.spacing, (3, 1, 1)))
    away = np.maximum(away - DOSE_SPACING_MM, 0)
    share = gaussian_filter(0.5 * np.exp(-((away / 14) ** 2)) + 0.52 * np.exp(-away / 70), 0.6)
    return Volume((prescription_gy * share * body.on(grid).to_array()).astype(np.float32), grid)
