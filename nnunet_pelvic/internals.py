"""Every private interface of a dependency that is used. A test fails when one of them moves."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray


def processor_has_bfloat16() -> bool:
    """Whether it has instructions for bfloat16. Without them, that is slower than float32."""
    return bool(torch.cpu._is_avx512_bf16_supported())


def sample_foreground_locations(labels: NDArray, regions: Sequence[Any]) -> dict[Any, NDArray]:
    """The voxels that nnU-Net's own trainers centre patches on."""
    from nnunetv2.preprocessing.preprocessors.default_preprocessor import DefaultPreprocessor

    return DefaultPreprocessor._sample_foreground_locations(labels, regions)
