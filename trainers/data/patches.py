"""Batches of patches, with a target and a loss mask for each structure."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypedDict

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from nnunet_pelvic.geometry.grid import box_between
from nnunet_pelvic.model.recipe import ResolvedRecipe
from nnunet_pelvic.preprocessing import Intensities
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.protocol import End
from nnunet_pelvic.trainers.data.augmentation import EXTENSION_SLICES, P_MIRROR, Appearance, Deformation
from nnunet_pelvic.trainers.data.cases import Summary, TrainingCase
from nnunet_pelvic.trainers.data.symmetry import mirror_twins

JITTER = 0.3  # how far from the patch's centre its organ may be, as a share of the patch
READERS = 4
CONTOUR_SHARE = 0.5  # of a student's target, where there are contours; the teacher's probability is the rest
P_CUT = 0.5  # that a scan which goes on past the last contoured slice is cut there, and extended


class Batch(TypedDict):
    """``data`` is ``(batch, 1, ...)``; the others are ``(batch, structures, ...)``, and boolean but in a student."""

    data: Tensor
    target: Tensor
    mask: Tensor


@dataclass(frozen=True)
class _Crop:
    """What one patch needs of its case.

    Attributes:
        known: Whether each structure is known on each of the case's slices.
        start: The crop's first voxel in the case; `centre` is the patch's.
    """

    image: Tensor
    states: Tensor
    known: Tensor
    start: NDArray
    centre: NDArray
    deformation: Deformation
    appearance: Appearance
    swapped: bool
    beliefs: Tensor | None


class Patches:
    """An endless stream of batches. Threads crop the cases for a GPU; all else happens on the device.

    A voxel leaves one structure's loss if it is inside the body on a slice where that structure is not known, and
    every structure's if it is padding.

    Args:
        names: The structures to give targets for.
        patch, spacing: On the network's axes, which `forward` makes from canonical ones.
        augment: Whether to apply the recipe's augmentation, and pseudo scan extension.
    """

    def __init__(
        self,
        cases: Sequence[TrainingCase],
        info: DatasetInfo,
        recipe: ResolvedRecipe,
        *,
        names: Sequence[str],
        intensities: Intensities,
        patch: ArrayLike,
        spacing: ArrayLike,
        batch_size: int,
        device: torch.device,
        forward: Sequence[int] = (0, 1, 2),
        augment: bool = True,
        seed: int | None = None,
    ) -> None:
        self.cases, self.recipe, self.names, self.augment = cases, recipe, names, augment
        self.intensities = intensities
        self.patch = np.take(patch, np.argsort(forward))
        self.spacing = np.take(spacing, np.argsort(forward))
        self.batch_size, self.device, self.forward = batch_size, device, forward
        self.extended = [spec for spec in info.protocol.learnt if spec.extend and augment]
        members = [[name in code for code in info.codes] for name in names]
        self.targets = torch.tensor([[False, *row, *row] for row in members], device=device)
        self.outputs = [info.protocol.names.index(name) for name in names]
        self.first_body_state = 1 + len(info.codes)
        twins = mirror_twins(info.protocol, names, cases, self.spacing[2]) if augment and recipe.swap_sides else None
        self.twins = torch.tensor(twins, device=device) if twins else None
        self.random = np.random.default_rng(seed)
        self.readers = None
        if device.type == "cuda":  # a new thread would pin its memory through the first GPU, whichever is ours
            self.readers = ThreadPoolExecutor(READERS, "patches", torch.cuda.set_device, (device.index or 0,))
        self.ahead: deque[Future[_Crop]] = deque()

    def __next__(self) -> Batch:
        samples = [self._sample(self._next_crop()) for _ in range(self.batch_size)]
        axes = (0, 1, *(axis + 2 for axis in self.forward))
        data, target, mask = (torch.stack(parts).permute(axes) for parts in zip(*samples, strict=True))
        return Batch(data=data.contiguous(memory_format=torch.channels_last_3d), target=target, mask=mask)

    def _next_crop(self) -> _Crop:
        if self.readers is None:
            return self._crop(self.random)
        while len(self.ahead) < READERS + 2 * self.batch_size:
            self.ahead.append(self.readers.submit(self._crop, self.random.spawn(1)[0]))
        return self.ahead.popleft().result()

    def _crop(self, random: np.random.Generator) -> _Crop:
        case = self.cases[int(random.integers(len(self.cases)))]
        image, states = case.arrays()
        known = self._known_slices(case.summary, len(image))
        first = self._extended_from("inferior", case.summary, 0, random)
        last = self._extended_from("superior", case.summary, len(image) - 1, random)
        if first is not None and last is not None and first > last:  # of two structures that share no slice
            first = None
        kept = slice(first, None if last is None else last + 1)
        image, states, known = image[kept], states[kept], known[:, kept]

        deformation, appearance = Deformation(), Appearance()
        if self.augment:
            ends = first is not None, last is not None
            deformation = Deformation.draw(random, self.recipe, self.patch, self.spacing, ends)
            appearance = Appearance.draw(random, self.recipe)
        below, above = deformation.extension
        lowest, highest = np.sort([(-below, 0, 0), np.add(image.shape, (above, 0, 0)) - self.patch], axis=0)
        start = random.integers(lowest, highest + 1)
        present = [case.summary.locations[name] for name in self.names if name in case.summary.locations]
        if present and random.random() < self.recipe.foreground_share:
            voxels = present[random.integers(len(present))]
            voxel = np.subtract(voxels[random.integers(len(voxels))], (first or 0, 0, 0))
            near = voxel + self.patch * (random.uniform(-JITTER, JITTER, 3) - 0.5)
            start = np.clip(np.round(near), lowest, highest)

        centre = start + (self.patch - 1) / 2
        reach = deformation.reach(self.patch)
        low = np.clip(np.floor(centre - reach), 0, np.subtract(image.shape, 1))
        box = box_between(low, np.maximum(np.ceil(centre + reach), low) + 1)
        swapped = self.twins is not None and random.random() < P_MIRROR
        staged = self._staged
        beliefs = staged(np.load(case.beliefs, mmap_mode="r")[:, kept][self.outputs, *box]) if case.beliefs else None
        arrays = staged(image[box]), staged(states[box]), staged(known)
        return _Crop(*arrays, low, centre, deformation, appearance, swapped, beliefs)

    def _staged(self, array: NDArray) -> Tensor:
        tensor = torch.from_numpy(np.array(array))
        return tensor.pin_memory() if self.readers else tensor

    def _known_slices(self, summary: Summary, slices: int) -> NDArray[np.bool_]:
        known = np.ones((len(self.names), slices), bool)
        if self.recipe.structure_masks:
            for row, name in zip(known, self.names, strict=True):
                first, last = summary.ranges[name]
                row &= (np.arange(slices) >= first) & (np.arange(slices) <= last)
                row[summary.skipped.get(name, [])] = False
        return known

    def _extended_from(self, end: End, summary: Summary, scan_end: int, random: np.random.Generator) -> int | None:
        """The last contoured slice at this end, which pseudo scan extension repeats; None if it is not applied.

        A closed end that is far from the scan's is the organ's own, and is never extended.
        """
        candidates = []
        for spec in self.extended:
            if spec.name in summary.measurements:
                contoured = summary.measurements[spec.name].slices[end == "superior"]
                if end in spec.open_ends or abs(scan_end - contoured) < EXTENSION_SLICES:
                    candidates.append(contoured)
        if scan_end in candidates:
            return scan_end
        if not candidates or random.random() >= P_CUT:
            return None
        return max(candidates) if end == "superior" else min(candidates)

    def _sample(self, crop: _Crop) -> tuple[Tensor, Tensor, Tensor]:
        image, states, known = (t.to(self.device, non_blocking=True) for t in (crop.image, crop.states, crop.known))
        slices = known.shape[1]
        at = crop.deformation.positions(self.patch, crop.centre, slices, self.device)
        scaled = [(at[axis] + (0.5 - crop.start[axis])) * (2 / image.shape[axis]) - 1 for axis in (2, 1, 0)]
        grid = torch.stack(scaled, -1)[None]
        image = functional.grid_sample(image.float()[None, None], grid, "bilinear", "border", align_corners=False)[0]
        states = functional.grid_sample(states.float()[None, None], grid, "nearest", align_corners=False)[0, 0].long()

        target = self.targets[:, states]
        is_known = known[:, at[0].round().long().clamp(0, slices - 1)]
        is_outside_body = states < self.first_body_state
        is_scanned = states > 0
        mask = (is_known | target | is_outside_body) & is_scanned
        if crop.beliefs is not None:
            beliefs = crop.beliefs.to(self.device, non_blocking=True)[None] / 255
            beliefs = functional.grid_sample(beliefs, grid, "bilinear", "border", align_corners=False)[0]
            target = beliefs.lerp(target.float(), CONTOUR_SHARE * mask) * is_scanned
            mask = is_scanned.expand_as(mask)
        image = crop.appearance.apply(image, self.intensities) * is_scanned
        if crop.swapped:
            return image.flip(-1), target[self.twins].flip(-1), mask[self.twins].flip(-1)
        return image, target, mask
