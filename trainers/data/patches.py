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
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.trainers.data.augmentation import P_MIRROR, Deformation
from nnunet_pelvic.trainers.data.cases import TrainingCase
from nnunet_pelvic.trainers.data.symmetry import mirror_twins

JITTER = 0.3  # how far from the patch's centre its organ may be, as a share of the patch
READERS = 4


class Batch(TypedDict):
    """``data`` is ``(batch, 1, ...)``; the others are boolean ``(batch, structures, ...)``."""

    data: Tensor
    target: Tensor
    mask: Tensor


@dataclass(frozen=True)
class _Crop:
    image: Tensor
    states: Tensor
    ranges: Tensor
    start: NDArray
    centre: NDArray
    slices: int
    deformation: Deformation
    swapped: bool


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
        patch: ArrayLike,
        spacing: ArrayLike,
        batch_size: int,
        device: torch.device,
        forward: Sequence[int] = (0, 1, 2),
        augment: bool = True,
        seed: int | None = None,
    ) -> None:
        self.cases, self.recipe, self.names, self.augment = cases, recipe, names, augment
        self.patch, self.spacing = (np.take(values, np.argsort(forward)) for values in (patch, spacing))
        self.batch_size, self.device, self.forward = batch_size, device, forward
        self.extended = [spec.name for spec in info.protocol.learnt if spec.extend]
        members = [[name in code for code in info.codes] for name in names]
        self.targets = torch.tensor([[False, *row, *row] for row in members], device=device)
        self.first_body_state = 1 + len(info.codes)
        self.twins = None
        if augment and recipe.swap_sides and (twins := mirror_twins(info.protocol, names, cases, self.spacing[2])):
            self.twins = torch.tensor(twins, device=device)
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
        (image, states), summary = case.arrays(), case.summary
        extents = [summary.measurements[name].slices for name in self.extended if name in summary.measurements]
        ends = any(first == 0 for first, _ in extents), any(last == len(image) - 1 for _, last in extents)
        deformation = Deformation.draw(random, self.recipe if self.augment else None, self.patch, self.spacing, ends)

        below, above = deformation.extension
        lowest, highest = np.sort([(-below, 0, 0), np.add(image.shape, (above, 0, 0)) - self.patch], axis=0)
        start = random.integers(lowest, highest + 1)
        present = [summary.locations[name] for name in self.names if name in summary.locations]
        if present and random.random() < (self.recipe.foreground_share or 0):
            voxels = present[random.integers(len(present))]
            near = voxels[random.integers(len(voxels))] + self.patch * (random.uniform(-JITTER, JITTER, 3) - 0.5)
            start = np.clip(np.round(near), lowest, highest)
        centre, reach = start + (self.patch - 1) / 2, deformation.reach(self.patch)
        low = np.clip(np.floor(centre - reach), 0, np.subtract(image.shape, 1))
        box = box_between(low, np.maximum(np.ceil(centre + reach), low) + 1)

        ranges = [summary.ranges[name] if self.recipe.structure_masks else (-1, len(image)) for name in self.names]
        tensors = [torch.from_numpy(np.array(a)) for a in (image[box], states[box], np.array(ranges, np.float32))]
        a, b, c = (tensor.pin_memory() if self.readers else tensor for tensor in tensors)
        swapped = self.twins is not None and random.random() < P_MIRROR
        return _Crop(a, b, c, low, centre, len(image), deformation, swapped)

    def _sample(self, crop: _Crop) -> tuple[Tensor, Tensor, Tensor]:
        image, states, ranges = (t.to(self.device, non_blocking=True) for t in (crop.image, crop.states, crop.ranges))
        at = crop.deformation.positions(self.patch, crop.centre, crop.slices, self.device)
        scaled = [(at[axis] + (0.5 - crop.start[axis])) * (2 / image.shape[axis]) - 1 for axis in (2, 1, 0)]
        grid = torch.stack(scaled, -1)[None]
        image = functional.grid_sample(image.float()[None, None], grid, "bilinear", "border", align_corners=False)[0]
        states = functional.grid_sample(states.float()[None, None], grid, "nearest", align_corners=False)[0, 0].long()

        target, z = self.targets[:, states], at[0].round()
        known = (z >= ranges[:, 0, None, None, None]) & (z <= ranges[:, 1, None, None, None])
        mask = (known | target | (states < self.first_body_state)) & (states > 0)
        image = crop.deformation.adjust(image) * (states > 0)
        if crop.swapped:
            return image.flip(-1), target[self.twins].flip(-1), mask[self.twins].flip(-1)
        return image, target, mask
