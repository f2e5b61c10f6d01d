"""A CT series as one volume."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset, dcmread

from nnunet_pelvic.dicom.elements import damage, reading
from nnunet_pelvic.dicom.images import MAX_SLICES, Image, stored_frames, to_hu
from nnunet_pelvic.dicom.index import Header, read_header
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.geometry.grid import DIRECTION_TOLERANCE, POSITION_TOLERANCE_MM, Grid, triple
from nnunet_pelvic.geometry.volume import Volume

MAX_VOXELS = 2**31
MAX_SHIFT = 0.25  # in pixels: how far a slice may lie beside the stack
WIDE_GAP = 1.5  # times the narrowest gap
AXIAL = 0.75  # the least cosine between the slice normal and the patient's long axis


def _normal(image: Image) -> NDArray[np.float64]:
    return np.cross(image.orientation[:3], image.orientation[3:])


def _hu(image: Image) -> NDArray:
    return to_hu(stored_frames(image.file, image.storage)[image.frame or 0], image)


def _is_reformat(image: Image) -> bool:
    """Whether it is soundly described, but coronal or sagittal."""
    a, b, c, d, e, f = image.orientation
    return abs(a * e - b * d) < AXIAL and abs(a * a + b * b + c * c - 1) + abs(d * d + e * e + f * f - 1) < 0.01


@dataclass(eq=False)
class CtSeries:
    """The files of one CT series. Nothing is checked or read until it is asked for; faults raise `InputError` then.

    Attributes:
        headers: Its files, copies included; at least one.
        damaged: Files that could not be read and may be slices of it.
        listed: The slice UIDs that its structure sets list.
        keep: Whatever must live as long as the series, such as the folder that a zip was unpacked to.
    """

    headers: list[Header]
    damaged: tuple[Header, ...] = ()
    listed: frozenset[str] = frozenset()
    keep: object = None

    @classmethod
    def from_files(cls, files: Iterable[Path]) -> Self:
        """The series that these files make up. Use `cohort.find.find_cases` on a folder that may hold others."""
        headers = [(file, read_header(file)) for file in files]
        if strangers := [file for file, header in headers if header is None or header.kind not in ("CT", "")]:
            raise InputError(f"{strangers[0]} is not a CT slice. Give the files of one CT series.")
        sound = [header for _, header in headers if header and not header.damage]
        broken = tuple(header for _, header in headers if header and header.damage)
        if broken and not sound:
            raise damage(broken[0].file, broken[0].damage)
        if (count := len({header.series for header in sound})) != 1:
            raise InputError(f"The files belong to {count} CT series. Give the files of one.")
        return cls(sound, broken)

    @property
    def uid(self) -> str:
        """The Series Instance UID; empty if it was blanked."""
        return next(iter(self.headers[0].series), "")

    @property
    def frame_of_reference(self) -> str:
        return next(iter(self.headers[0].frames), "")

    @property
    def position(self) -> str | None:
        """DICOM's Patient Position, such as HFS."""
        return self.headers[0].position or None

    @cached_property
    def images(self) -> tuple[Image, ...]:
        """Its axial slices in no order, without copies, and unchecked."""
        unique = {(i.sop_uid, i.frame, i.position, i.orientation): i for h in self.headers[::-1] for i in h.images}
        return tuple(image for image in unique.values() if not _is_reformat(image))

    @cached_property
    def grid(self) -> Grid:
        """Where the voxels are, in the canonical orientation, with each slice on its true plane."""
        return self._stack[1].reoriented()

    @property
    def sop_uids(self) -> tuple[str, ...]:
        """One for each slice of `grid`. The slices of a multi-frame file share theirs."""
        return tuple(image.sop_uid for image in self._stack[0])

    @property
    def frame_numbers(self) -> tuple[int | None, ...]:
        """For each slice of `grid`, its frame (from 1) in a multi-frame file, or None."""
        return tuple(None if image.frame is None else image.frame + 1 for image in self._stack[0])

    @property
    def files(self) -> tuple[Path, ...]:
        """Each file once, from the feet to the head."""
        return tuple(dict.fromkeys(image.file for image in self._stack[0]))

    @cached_property
    def header(self) -> Dataset:
        """One slice's attributes, without pixels."""
        file = self.images[0].file if self.images else self.headers[0].file
        with reading(file):
            return dcmread(file, force=True, stop_before_pixels=True)

    def volume(self) -> Volume:
        """The CT in HU on `grid`: int16 if that is exact, else float32. It is read anew on each call."""
        images, stored_grid = self._stack
        if unit := next((image.unit for image in images if image.unit), ""):
            raise self._refusal(f"is a map in {unit}, not an image in Hounsfield units", "Export the planning CT")
        slices = defaultdict(list)
        for index, image in enumerate(images):
            slices[image.file].append(index)
        order, flips = stored_grid.reorientation()
        array = np.empty(self.grid.shape, np.int16)
        for file, indices in slices.items():
            frames = stored_frames(file, images[indices[0]].storage)
            for index in indices:
                hu = to_hu(frames[images[index].frame or 0], images[index])
                array = array.astype(np.result_type(array, hu), copy=False)
                array[index] = np.flip(hu[None].transpose(order), flips)[0]
        return Volume(array, self.grid)

    def _refusal(self, cause: str, remedy: str) -> InputError:
        return InputError(f"The CT of {self.headers[0].file} {cause}. {remedy}.")

    @cached_property
    def _stack(self) -> tuple[list[Image], Grid]:
        """The slices from the feet to the head, and their grid with rows and columns as stored."""
        if self.damaged:
            raise damage(self.damaged[0].file, f"{self.damaged[0].damage}; the CT would lack a slice")
        if not self.images:
            raise self._refusal("has coronal or sagittal slices", "Export the axial series")
        first = self.images[0]
        if len(self.images) > MAX_SLICES or len(self.images) * np.prod(first.storage.shape) > MAX_VOXELS:
            raise self._refusal(f"is past the limit of {MAX_SLICES:,} slices or 2^31 voxels", "Export a part of it")
        self._require_alike()
        normal = _normal(first) * np.sign(_normal(first)[2]) / np.linalg.norm(_normal(first))
        images = self._one_on_each_plane(sorted(self.images, key=lambda image: normal @ image.position), normal)
        if len(images) < 2:
            raise self._refusal("has only one slice", "Export the whole series")
        offsets = np.array([image.position for image in images]) - images[0].position
        planes = offsets @ normal
        shifts = np.linalg.norm(offsets - np.outer(planes, normal), axis=1)
        if shifts.max() > MAX_SHIFT * min(first.spacing):
            raise self._refusal(
                f"has a gantry tilt, or slices shifted sideways (by up to {shifts.max():.3g} mm)",
                "Export it resampled to upright slices, with its structures",
            )
        self._require_complete(images, np.diff(planes))
        axes = triple(normal), triple(first.orientation[3:]), triple(first.orientation[:3])
        like = Grid((1, *first.storage.shape), triple((1, *first.spacing)), triple(images[0].position), axes)
        return images, Grid.from_planes(planes, like)

    def _require_alike(self) -> None:
        layouts = np.array([(*i.storage.shape, *i.spacing, *i.orientation) for i in self.images])
        odd = np.abs(layouts - np.median(layouts, axis=0)).max(axis=1)
        if odd.max() > DIRECTION_TOLERANCE:
            raise self._refusal(
                f"has slices that differ in matrix, pixel size or orientation ({self.images[odd.argmax()].file.name})",
                "Export one reconstruction alone",
            )
        directions = layouts[0, 4:].reshape(2, 3)
        if not np.allclose(directions @ directions.T, np.eye(2), atol=DIRECTION_TOLERANCE):
            raise damage(self.images[0].file, "its rows and columns are not perpendicular unit vectors")

    def _one_on_each_plane(self, images: list[Image], normal: NDArray) -> list[Image]:
        """Drop slices that were saved again under a new UID, keeping the one that the structure sets know."""
        kept = images[:1]
        for image in images[1:]:
            if normal @ image.position - normal @ kept[-1].position > POSITION_TOLERANCE_MM:
                kept.append(image)
            elif not np.array_equal(_hu(image), _hu(kept[-1])):
                raise self._refusal(
                    f"has different images at z = {image.position[2]:g} mm, as the phases of a 4D or contrast scan do",
                    "Export one phase alone",
                )
            elif image.sop_uid in self.listed:
                kept[-1] = image
        return kept

    def _require_complete(self, images: list[Image], gaps: NDArray) -> None:
        """A wide gap is the scanner's own unless the instance numbers or a structure set say that slices are absent."""
        wide = gaps > WIDE_GAP * gaps.min()
        present = {image.sop_uid for image in images}
        if not wide.any() or self.listed == present:
            return
        steps = np.abs(np.diff(np.array([image.number for image in images], dtype=float)))
        numbered = steps[~wide].min() > 0
        skipped = steps > np.median(steps[~wide]) if numbered else False
        # Failing that, one wide gap of whole slices is a loss, and a run of equal ones is a coarser part of the scan.
        alike = np.isclose(gaps[1:], gaps[:-1], rtol=0.1)
        lone = ~np.append(alike, False) & ~np.append(False, alike)
        lone &= np.abs(gaps / gaps.min() - np.round(gaps / gaps.min())) < 0.05
        wide &= skipped | lone & (self.listed > present or not (numbered or images[0].frame is not None))
        if wide.any():
            at = int(np.argmax(np.where(wide, gaps, 0)))
            raise self._refusal(
                f"has missing slices: there is a gap of {gaps[at]:.3g} mm after z = {images[at].position[2]:g} mm, "
                f"where others are {gaps.min():.3g} mm apart",
                "Export the whole series again",
            )
