"""The second paper's training."""

import torch

from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.losses import Loss, weighted_cross_entropy

BETAS = (0.9, 0.999)
WEIGHT_DECAY = 5e-4


class ResUNet3DTrainer(MaskedTrainer):
    """ResUNet3D with weighted cross-entropy, Adam with weight decay, and linear decay over the second half."""

    network_name = "resunet3d"

    def criterion(self) -> Loss:
        return weighted_cross_entropy

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, None]:
        parameters, fused = self.network.parameters(), self.device.type == "cuda"
        return torch.optim.Adam(parameters, self.initial_lr, BETAS, weight_decay=WEIGHT_DECAY, fused=fused), None

    def decay(self, progress: float) -> float:
        return min(1.0, 2 * (1 - progress))
