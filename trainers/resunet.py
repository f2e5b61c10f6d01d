"""``nnUNetv2_train -tr ResUNet3DTrainer``."""

from nnunet_pelvic.trainers.base import MaskedTrainer


class ResUNet3DTrainer(MaskedTrainer):
    """Trains the second paper's ResUNet3D."""

    network_name = "resunet3d"
