"""``nnUNetv2_train -tr MaskedPlainTrainer`` and ``-tr MaskedResidualTrainer``."""

from nnunet_pelvic.trainers.base import MaskedTrainer


class MaskedPlainTrainer(MaskedTrainer):
    """Trains nnU-Net's plain U-Net with overlapping outputs, each under its own mask."""

    network_name = "nnunet-plain"


class MaskedResidualTrainer(MaskedTrainer):
    """The same for nnU-Net's U-Net with a residual encoder."""

    network_name = "nnunet-residual"
