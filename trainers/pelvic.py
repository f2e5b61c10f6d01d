"""The first paper's training."""

import torch

from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.losses import Loss, dice_bce

DECAY_POWER = 0.9


class PelvicSATrainer(MaskedTrainer):
    """Pelvic U-Net with the masked BCE and Dice loss, Adam and polynomial decay."""

    network_name = "pelvic-unet"

    def criterion(self) -> Loss:
        return dice_bce

    def configure_optimizers(self) -> tuple[torch.optim.Optimizer, None]:
        return torch.optim.Adam(self.network.parameters(), self.initial_lr, fused=self.device.type == "cuda"), None

    def decay(self, progress: float) -> float:
        return (1 - progress) ** DECAY_POWER
