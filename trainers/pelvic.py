"""``nnUNetv2_train -tr PelvicSATrainer``."""

from nnunet_pelvic.trainers.base import MaskedTrainer


class PelvicSATrainer(MaskedTrainer):
    """Trains the first paper's Pelvic U-Net."""

    network_name = "pelvic-unet"
