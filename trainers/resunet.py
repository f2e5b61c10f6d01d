"""The second paper's training."""

from typing import Any, ClassVar

from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.losses import Loss, weighted_cross_entropy


class ResUNet3DTrainer(MaskedTrainer):
    """ResUNet3D with weighted cross-entropy, Adam with weight decay, and linear decay over the second half."""

    network_name = "resunet3d"
    adam: ClassVar[dict[str, Any]] = {"betas": (0.9, 0.999), "weight_decay": 5e-4}

    def criterion(self) -> Loss:
        return weighted_cross_entropy

    def decay(self, progress: float) -> float:
        return min(1.0, 2 * (1 - progress))
