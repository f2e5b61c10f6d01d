import pydoc

import pytest
import torch
from torch.nn import functional

from nnunet_pelvic.model.torch_backend import for_prediction
from nnunet_pelvic.networks.architecture import describe
from nnunet_pelvic.networks.pelvic_unet import PelvicUNet
from nnunet_pelvic.networks.resunet import ResUNet3D
from nnunet_pelvic.networks.shuffle_attention import ShuffleAttention, _Moments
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


@pytest.mark.parametrize("network", ["nnunet-plain", "nnunet-residual"])
def test_a_flipped_stock_network_is_the_same_one_in_a_mirror(network):
    entry = describe(Recipe(network=network), (4, 8), [(3, 3, 3)] * 2, [(1, 1, 1), (2, 2, 2)])
    build = pydoc.locate(entry["network_class_name"])
    plain, flipped = build(1, 2, **entry["arch_kwargs"]), build(1, 2, **entry["arch_kwargs"], flips=[1, 2])
    flipped.load_state_dict(plain.state_dict())
    x = torch.randn(1, 1, 4, 8, 8)
    torch.testing.assert_close(flipped(x.flip(3, 4)).flip(3, 4), plain(x))


def test_attention_has_the_gradient_of_its_formula():
    torch.manual_seed(0)
    x = torch.randn(2, 4, 3, 3, 3, requires_grad=True)
    by_mean, by_variance = torch.randn(2, 2, 4, 1, 1, 1)
    mean, variance = _Moments.apply(x)
    (ours,) = torch.autograd.grad((mean * by_mean + variance * by_variance).sum(), x)
    variance, mean = torch.var_mean(x, (2, 3, 4), correction=0, keepdim=True)
    (theirs,) = torch.autograd.grad((mean * by_mean + variance * by_variance).sum(), x)
    torch.testing.assert_close(ours, theirs)
