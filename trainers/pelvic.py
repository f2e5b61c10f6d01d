"""The first paper's training."""

from functools import partial

from nnunet_pelvic.trainers.base import MaskedTrainer
from nnunet_pelvic.trainers.losses import Loss, dice_bce

DECAY_POWER = 0.9


class PelvicSATrainer(MaskedTrainer):
    """Pelvic U-Net with the masked BCE and Dice loss and polynomial decay."""

    network_name = "pelvic-unet"

    def criterion(self) -> Loss:
        return partial(dice_bce, entropy_weight=self.recipe.entropy_weight or 1.0)

    def decay(self, progress: float) -> float:
        return (1 - progress) ** DECAY_POWER
