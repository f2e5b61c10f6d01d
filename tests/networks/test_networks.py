import pytest
import torch
from torch.nn import functional

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.torch_backend import for_prediction
from nnunet_pelvic.networks.architecture import describe, narrowed
from nnunet_pelvic.networks.pelvic_unet import PelvicUNet
from nnunet_pelvic.networks.resunet import ResUNet3D
from nnunet_pelvic.networks.shuffle_attention import ShuffleAttention
from nnunet_pelvic.structures.recipe import Recipe

TINY = {"features_per_stage": (4, 8, 8), "kernel_sizes": [(3, 3, 3)] * 3, "strides": [(1, 1, 1), (1, 2, 2), (2, 2, 2)]}


def test_the_default_network_has_the_authors_parameters():
    assert sum(parameter.numel() for parameter in PelvicUNet().parameters()) == 27_645_782


def test_deep_supervision_gives_five_outputs_from_fine_to_coarse():
    outputs = PelvicUNet(deep_supervision=True)(torch.zeros(2, 1, 16, 32, 32))
    sizes = [(16, 32, 32), (16, 16, 16), (8, 8, 8), (4, 4, 4), (2, 2, 2)]
    assert [output.shape for output in outputs] == [(2, 10, *size) for size in sizes]


def test_shuffle_attention_equals_the_steps_of_its_paper():
    torch.manual_seed(0)
    attention, x = ShuffleAttention(24, groups=4), torch.randn(2, 24, 3, 5, 4) * 2 + 1
    for parameter in attention.parameters():
        parameter.data.normal_()
    cw, cb, sw, sb = (
        getattr(attention, f"{half}_{kind}").view(1, 3, 1, 1, 1)
        for half in ("channel", "spatial")
        for kind in ("weight", "bias")
    )
    first, second = x.reshape(8, 6, 3, 5, 4).chunk(2, dim=1)
    first = first * torch.sigmoid(cw * functional.adaptive_avg_pool3d(first, 1) + cb)
    second = second * torch.sigmoid(
        sw * functional.group_norm(second, 3, attention.norm_weight, attention.norm_bias) + sb
    )
    expected = functional.channel_shuffle(torch.cat([first, second], 1).reshape(x.shape), 2)
    torch.testing.assert_close(attention(x), expected)


def test_attention_refuses_a_width_that_its_groups_do_not_divide():
    with pytest.raises(ValueError, match="divisible by 32"):
        ShuffleAttention(48, groups=16)


@pytest.mark.parametrize(
    "build", [lambda: PelvicUNet(1, 3, attention_groups=2, **TINY), lambda: ResUNet3D(1, 3, **TINY)]
)
def test_folding_norms_and_shuffles_changes_no_logit(build):
    torch.manual_seed(0)
    network, x = build(), torch.randn(2, 1, 8, 16, 16)
    network(3 * x + 1)  # moves the running statistics
    expected = network.eval()(x)
    torch.testing.assert_close(for_prediction(network)(x), expected, atol=1e-4, rtol=1e-4)


def test_a_student_keeps_the_proportions():
    teacher = describe(Recipe(), (32, 64, 128, 256, 320, 320), [(3, 3, 3)] * 6, [(2, 2, 2)] * 6)
    arguments = narrowed(teacher, 8)["arch_kwargs"]
    assert (arguments["features_per_stage"], arguments["attention_groups"]) == ([8, 16, 32, 64, 80, 80], 4)
    with pytest.raises(InputError, match="from 2 to 32"):
        narrowed(teacher, 64)
