"""The label manager that keeps overlaps through nnU-Net's export."""

import numpy as np
import torch
from nnunetv2.utilities.label_handling.label_handling import LabelManager
from numpy.typing import NDArray
from torch import Tensor

PROBABILITY_FLOOR = 1e-7


class OverlapLabelManager(LabelManager):
    """Gives each voxel the likeliest known combination of structures, where nnU-Net paints one over another."""

    def convert_logits_to_segmentation(self, predicted_logits: NDArray | Tensor) -> NDArray | Tensor:
        logits = torch.as_tensor(predicted_logits)
        members = [[code in region for region in self.foreground_regions] for code in range(max(self.all_labels) + 1)]
        table = torch.tensor(members, dtype=torch.float32, device=logits.device)
        codes = torch.zeros(logits.shape[1:], dtype=torch.int16, device=logits.device)
        for plane, values in zip(codes, logits.unbind(1), strict=True):
            # With independent outputs, a combination's log-likelihood is the sum of its logits plus a constant.
            some = values.amax(0) > 0
            plane[some] = (table @ values[:, some].float()).argmax(0).to(codes.dtype)
        return codes.numpy() if isinstance(predicted_logits, np.ndarray) else codes

    def convert_probabilities_to_segmentation(self, predicted_probabilities: NDArray | Tensor) -> NDArray | Tensor:
        logits = torch.as_tensor(predicted_probabilities).float().logit(PROBABILITY_FLOOR)
        is_array = isinstance(predicted_probabilities, np.ndarray)
        return self.convert_logits_to_segmentation(logits.numpy() if is_array else logits)
