import numpy as np
import pytest
import torch

from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.networks.resunet import ResUNet3D
from nnunet_pelvic.preprocessing import preprocess
from nnunet_pelvic.structures.loading import load_protocol
from nnunet_pelvic.trainers.preparation import Dataset
from tests.toy import toy_case, toy_protocol, write_toy_cohort


@pytest.fixture
def second_paper(tmp_path):
    """A toy patient, 84 x 124 mm across, with the recipe of `abdomen`."""
    protocol = toy_protocol().model_copy(update={"recipe": load_protocol("abdomen").recipe})
    return Dataset(convert(write_toy_cohort(tmp_path / "export", 2), 1, protocol).folder)


def test_the_default_patch_is_no_larger_than_the_patients_need(second_paper):
    assert second_paper.plan("full").configuration().patch_size == (32, 48, 64)


def test_the_size_paper_keeps_the_papers_patch(second_paper):
    assert second_paper.plan("paper").configuration().patch_size == (32, 320, 320)


def test_a_network_sees_the_papers_window_from_minus_one_and_its_padding_as_air(second_paper):
    plans, ct = second_paper.plan("paper"), toy_case(0).ct
    ct.array[:14], ct.array[14:] = -1000, 4000
    image = preprocess(ct, body_mask(toy_case(0).ct).box, plans.configuration(), plans.intensities).array
    arguments = plans.configuration().architecture.arch_kwargs | {"features_per_stage": [2] * 5}
    network, seen = ResUNet3D(1, 1, **arguments).eval(), []
    network.decoder.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].mean().item()))
    for value in (image[0].mean(), image[-1].mean(), np.float32(0)):  # nnU-Net pads with zeros, and so do we
        network(torch.full((1, 1, 16, 16, 16), float(value)))
    assert seen == pytest.approx([-1, 1, -1], abs=1e-3)
