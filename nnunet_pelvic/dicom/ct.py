"""A CT series as one volume."""

import logging
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from nnunet_pelvic.dicom.elements import open_dicom, reading
from nnunet_pelvic.dicom.gaps import missing_slices
from nnunet_pelvic.dicom.images import MAX_SLICES, Image, directions, stored_frames, to_hu
from nnunet_pelvic.dicom.index import Header, read_header
from nnunet_pelvic.dicom.passes import FEWEST_IN_RUN, is_even, woven_passes
from nnunet_pelvic.errors import InputError, name_some
from nnunet_pelvic.geometry.contours import SAME_PLANE_MM
from nnunet_pelvic.geometry.grid import DIRECTION_TOLERANCE, Grid, triple
from nnunet_pelvic.geometry.limits import MAX_LENGTH_MM, require_plausible
from nnunet_pelvic.geometry.volume import Volume

log = logging.getLogger(__name__)

MAX_SHIFT = 0.25  # in pixels: how far a slice may lie beside the stack
AXIAL = 0.75  # the least cosine between the slice normal and the patient's long axis


def _heights(images: Iterable[Image], normal: NDArray) -> NDArray[np.float64]:
    return np.array([image.position for image in images]) @ normal


def _hu(image: Image) -> NDArray:
    (stored,) = stored_frames(image.file, image.storage, [image.frame or 0])
    return to_hu(stored, image)


def _is_reformat(image: Image) -> bool:
    """Whether it is soundly described, but coronal or sagittal."""
    a, b, c, d, e, f = image.orientation
    sound = abs(a * a + b * b + c * c - 1) + abs(d * d + e * e + f * f - 1) < 0.01
    return sound and abs(a * e - b * d) < AXIAL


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

    def __repr__(self) -> str:
        return f"CtSeries({len(self.headers)} files in {str(self.headers[0].file.parent)!r})"

    @classmethod
    def from_files(cls, files: Iterable[Path]) -> Self:
        """The series that these files make up. Use `cohort.find.find_cases` on a folder that may hold others."""
        headers = [(file, read_header(file)) for file in files]
        strangers = [file for file, header in headers if header is None or header.kind not in ("CT", "")]
        if strangers:
            raise InputError(f"{strangers[0]} is not a CT slice. Give the files of one CT series.")
        sound = [header for _, header in headers if header and not header.damage]
        broken = tuple(header for _, header in headers if header and header.damage)
        if broken and not sound:
            raise broken[0].error()
        count = len({header.series for header in sound})
        if count != 1:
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
        unique = {
            (i.sop_uid or i.file, i.frame, i.position, i.orientation): i for h in self.headers[::-1] for i in h.images
        }
        axial = [image for image in unique.values() if not _is_reformat(image)]
        in_hu = {image.position for image in axial if not image.unit}
        return tuple(image for image in axial if not image.unit or image.position not in in_hu)

    @property
    def unit(self) -> str:
        """What its slices say that their values are; empty for HU."""
        return next((image.unit for image in self.images if image.unit), "")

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
        file = self.images[-1].file if self.images else self.headers[0].file
        with reading(file):
            return open_dicom(file, pixels=False)

    def volume(self) -> Volume:
        """The CT in HU on `grid`: int16 if that is exact, else float32. It is read anew on each call."""
        images, stored_grid = self._stack
        if self.unit:
            raise self._refusal(f"is a map in {self.unit}, not an image in Hounsfield units", "Export the planning CT")
        slices = defaultdict(list)
        for index, image in enumerate(images):
            slices[image.file].append(index)
        order, flips = stored_grid.reorientation()
        array = np.empty(self.grid.shape, np.int16)
        for file, indices in slices.items():
            frames = stored_frames(file, images[indices[0]].storage, [images[index].frame or 0 for index in indices])
            for index, stored in zip(indices, frames, strict=True):
                hu = to_hu(stored, images[index])
                array = array.astype(np.result_type(array, hu), copy=False)
                array[index] = np.flip(hu[None].transpose(order), flips)[0]
        return Volume(array, self.grid)

    @property
    def _name(self) -> str:
        return f"The CT of {self.headers[0].file}"

    def _refusal(self, cause: str, remedy: str) -> InputError:
        return InputError(f"{self._name} {cause}. {remedy}.")

    @cached_property
    def _stack(self) -> tuple[list[Image], Grid]:
        """The slices from the feet to the head, and their grid with rows and columns as stored."""
        self._require_usable()
        self._require_one_frame()
        images = self._alike()
        one_slice = self._slice_grid(images[0])
        require_plausible(one_slice, self._name)  # before any pixel is read
        normal = np.array(one_slice.axes[0])
        images = sorted(images, key=lambda image: normal @ image.position)
        images = self._one_pass(images, normal)
        images = self._one_on_each_plane(images, normal)
        images = self._without_intruders(images, normal)
        if len(images) < 2:
            raise self._refusal("has only one slice", "Export the whole series")
        heights = _heights(images, normal)
        self._require_upright(images, normal)
        if np.ptp(heights) <= MAX_LENGTH_MM:  # beyond that, positions are wrong rather than slices missing
            self._require_complete(images, heights)
        grid = Grid.from_planes(heights - heights[0], self._slice_grid(images[0]))
        require_plausible(grid, self._name)
        return images, grid

    @staticmethod
    def _slice_grid(image: Image) -> Grid:
        with reading(image.file):
            along_row, along_column = directions(image.orientation, image.storage.shape)
            normal = np.cross(along_row, along_column)
            normal *= np.sign(normal[2]) / np.linalg.norm(normal)
            axes = triple(normal), triple(along_column), triple(along_row)
            return Grid((1, *image.storage.shape), triple((1, *image.spacing)), triple(image.position), axes)

    def _require_usable(self) -> None:
        if self.damaged:
            raise self.damaged[0].error("the CT would lack a slice")
        if not self.images:
            raise self._refusal("has coronal or sagittal slices", "Export the axial series")
        if len(self.images) > MAX_SLICES:
            raise self._refusal(f"is past the limit of {MAX_SLICES:,} slices", "Export a part of it")

    def _require_one_frame(self) -> None:
        """Positions in different frames cannot be compared. But a frame for each slice is an anonymiser's work."""
        files = defaultdict(list)
        for header in self.headers:
            if header.frames:
                files[header.frames].append(header.file)
        if len(files) < 2:
            return
        if all(len(shared) == 1 for shared in files.values()):
            log.warning("%s names another frame of reference on each slice. It is read as one scan.", self._name)
            return
        odd = min(files.values(), key=len)[0]
        raise self._refusal(
            f"has slices in {len(files)} frames of reference ({odd.name} differs from the others)",
            "Export one scan alone, and anonymise all its slices in one run",
        )

    def _alike(self) -> list[Image]:
        """Slices must have one layout. Others are dropped only if the structure sets list exactly those that have."""
        layouts = np.array([(*i.storage.shape, *i.spacing, *i.orientation) for i in self.images])
        listed = np.array([image.sop_uid in self.listed for image in self.images])
        usual = np.median(layouts[listed] if listed.any() else layouts, axis=0)
        deviations = np.abs(layouts - usual).max(axis=1)
        alike = deviations <= DIRECTION_TOLERANCE
        if alike.all():
            return list(self.images)
        odd = self.images[deviations.argmax()].file.name
        if not listed.any() or not np.array_equal(alike, listed) or listed.sum() < len(self.listed):
            raise self._refusal(
                f"has slices that differ in matrix, pixel size or orientation ({odd})",
                "Export one reconstruction alone",
            )
        log.warning("%s holds other images, such as %s. Those that its structure set lists are read.", self._name, odd)
        return list(compress(self.images, alike))

    def _one_pass(self, images: list[Image], normal: NDArray) -> list[Image]:
        """Of acquisitions that overlap, only the one that the structure sets list."""
        pairs = woven_passes(images, _heights(images, normal))
        if not pairs:
            return images
        unlisted = set()
        for one in (one for pair in pairs for one in pair):
            if self.listed.isdisjoint(images[index].sop_uid for index in one):
                unlisted.update(one)
        kept = [image for index, image in enumerate(images) if index not in unlisted]
        woven = {index for pair in pairs for one in pair for index in one}
        if woven == unlisted or woven_passes(kept, _heights(kept, normal)):
            lowest = images[min(woven)].position[2]
            raise self._refusal(
                f"holds several acquisitions, whose slices lie between each other's from z = {lowest:g} mm",
                "Export one acquisition alone",
            )
        log.warning("%s holds several acquisitions. Only the one that its structure set lists is read.", self._name)
        return kept

    def _one_on_each_plane(self, images: list[Image], normal: NDArray) -> list[Image]:
        """Where a plane has several slices: the one that the structure sets list, or else any of identical ones."""
        starts = np.flatnonzero(np.diff(_heights(images, normal), prepend=-np.inf) > SAME_PLANE_MM)
        kept = []
        for start, stop in zip(starts, [*starts[1:], len(images)], strict=True):
            rivals = images[start:stop]
            first, *others = [image for image in rivals if image.sop_uid in self.listed] or rivals
            if any(not np.array_equal(_hu(other), _hu(first)) for other in others):
                raise self._refusal(
                    f"has different images at z = {first.position[2]:g} mm, as the phases of a 4D or contrast scan do",
                    "Export one phase alone",
                )
            kept.append(first)
        if len(kept) < len(images) and self.listed:
            log.warning("%s has several images on a plane. Those that its structure set lists are read.", self._name)
        return kept

    def _without_intruders(self, images: list[Image], normal: NDArray) -> list[Image]:
        """Drop odd slices between the even ones that the structure sets list; they would have no contours."""
        heights = _heights(images, normal)
        listed = np.array([image.sop_uid in self.listed for image in images])
        if listed.sum() < FEWEST_IN_RUN or not is_even(heights[listed]) or is_even(heights):
            return images
        intruders = ~listed & (heights > heights[listed][0]) & (heights < heights[listed][-1])
        if not intruders.any() or intruders.sum() > listed.sum() / 2:
            return images
        names = name_some(image.file.name for image in compress(images, intruders))
        log.warning("%s: left out, as they lie between the slices that its structure set lists: %s.", self._name, names)
        return list(compress(images, ~intruders))

    def _require_upright(self, images: list[Image], normal: NDArray) -> None:
        offsets = np.array([image.position for image in images]) - images[0].position
        sideways = offsets - np.outer(offsets @ normal, normal)
        shift = np.linalg.norm(sideways, axis=1).max()
        if shift > MAX_SHIFT * min(images[0].spacing):
            raise self._refusal(
                f"has a gantry tilt, or slices shifted sideways (by up to {shift:.3g} mm)",
                "Export it resampled to upright slices, with its structures",
            )

    def _require_complete(self, images: list[Image], heights: NDArray) -> None:
        present = {image.sop_uid for image in images}
        if self.listed == present:
            return
        in_frames = images[0].frame is not None  # no frame gets lost from its file
        numbers = range(len(images)) if in_frames else [image.number for image in images]
        thicknesses = [image.thickness for image in images]
        gap = missing_slices(heights, numbers, thicknesses, more_are_listed=self.listed > present)
        if gap:
            raise self._refusal(f"has missing slices: {gap}", "Export the whole series again")
