"""What tiling needs of a stage's networks, whatever runs them."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nnunet_pelvic.geometry.grid import Box, Shape, box_between
from nnunet_pelvic.geometry.memory import Memory

Activation = Callable[[NDArray], NDArray]
"""Turns ``(outputs, z, y, x)`` logits into fields that are positive inside."""


class Ensemble(Protocol):
    """One network for each fold, on canonical ``(z, y, x)`` tiles. They were trained on tiles of the shape `patch`."""

    patch: Shape
    size: int

    def logits(self, tile: NDArray, member: int) -> Any:
        """``(outputs, z, y, x)``, left where the network ran. They may be overwritten by the next call."""

    def memory(self, values: int = 0) -> Memory:
        """Its device's, if there is room for this many numbers."""

    def release(self) -> None:
        """Give back the working memory of the last tile."""


def cut_tile(image: NDArray, start: NDArray, shape: Shape) -> tuple[NDArray, Box, Box]:
    """A tile that is padded with zeros; and the part of it that is image, as a box of the image and of the tile."""
    low = np.maximum(start, 0)
    high = np.minimum(start + shape, image.shape)
    in_image = box_between(low, high)
    in_tile = box_between(low - start, high - start)
    tile = np.zeros(shape, np.float32)
    tile[in_tile] = image[in_image]
    return tile, in_image, in_tile


def activated(logits: Any, activation: Activation | None, memory: Memory) -> Any:
    return memory.take(logits if activation is None else activation(memory.to_host(logits)))
