"""Networks that look at one voxel at a time, so that the right answer is known however they are tiled."""

from dataclasses import dataclass, field

import numpy as np

from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.memory import HOST
from nnunet_pelvic.geometry.volume import Mask, Volume


@dataclass
class Threshold:
    """Output 0 is where the image is above a member's level, and output 1 where it is 2 more."""

    patch: tuple
    levels: tuple = (0,)
    voxels: dict = field(default_factory=dict)  # that each member was given

    @property
    def size(self):
        return len(self.levels)

    def logits(self, tile, member):
        self.voxels[member] = self.voxels.get(member, 0) + tile.size
        return np.stack([tile, tile - 2]) - np.float32(self.levels[member])

    def memory(self, values=0):
        return HOST

    def release(self):
        pass


def image(shape, *blobs):
    array = np.full(shape, -9, np.float32)
    for box, value in blobs:
        array[box] = value
    return Volume(array, Grid(shape, (3.0, 3.0, 3.0)))


def found(prediction, output):
    return prediction.field(output).mask().on(prediction.grid).to_array()


def everywhere(volume):
    return Mask.from_array(np.ones(volume.grid.shape), volume.grid)
