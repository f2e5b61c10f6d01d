"""Models from nnU-Net's own trainer, on a dataset that this project did not make."""

import json

import numpy as np
import pytest
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

from nnunet_pelvic.cohort.mask_folder import write_mask_folder
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import write_json
from nnunet_pelvic.geometry.image_files import read_volume, write_volume
from nnunet_pelvic.geometry.memory import HOST
from nnunet_pelvic.inference import stock
from nnunet_pelvic.inference.contour import Options, contour
from nnunet_pelvic.inference.delineate import delineate
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.package import package
from nnunet_pelvic.inference.segment import Segmenter, Settings
from nnunet_pelvic.model import int8
from nnunet_pelvic.model.compiled import CompiledEnsemble
from nnunet_pelvic.model.compiling import float_graphs
from tests.stock_models import LABELS, stock_model
from tests.toy import toy_case


@pytest.mark.parametrize(
    ("configuration", "reader", "spacing"),
    [
        ("3d_fullres", "SimpleITKIO", [3.0, 2.5, 2.5]),
        ("3d_fullres", "NibabelIOWithReorient", [3.0, 4.0, 4.0]),
        ("3d_fullres", "SimpleITKIO", [10.0, 3.0, 3.0]),
        ("2d", "NibabelIO", [3.0, 2.0, 2.0]),
    ],
)
def test_contour_gives_nnunets_masks(tmp_path, configuration, reader, spacing):
    folder, ct = stock_model(configuration, reader, spacing), toy_case(7).ct
    write_volume(ct, tmp_path / "ct.nii.gz")
    predictor = nnUNetPredictor(
        use_mirroring=False, device=torch.device("cpu"), perform_everything_on_device=False, allow_tqdm=False
    )
    predictor.initialize_from_trained_model_folder(str(folder), (0,))
    io = predictor.plans_manager.image_reader_writer_class()
    image, properties = io.read_images([str(tmp_path / "ct.nii.gz")])
    io.write_seg(predictor.predict_single_npy_array(image, properties), str(tmp_path / "labels.nii.gz"), properties)
    labels = read_volume(tmp_path / "labels.nii.gz").array

    for name, mask in delineate(
        ct, Segmenter(load_model(folder), Settings(exact=True, orientation="LPS")), smooth=False
    ).masks.items():
        # nnU-Net blends in 16 bits, which leaves no digits in the outermost voxels of a tile.
        ours, theirs = (voxels[3:-3, 4:-4, 4:-4] for voxels in (mask.to_array(), labels == LABELS[name]))
        assert 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum()) > 0.995


def test_plans_from_before_nnunet_2_4_give_the_same_network():
    folder = stock_model("3d_fullres", "SimpleITKIO", [3.0, 2.5, 2.5])
    tile = torch.randn(1, 1, *load_model(folder).coarse.info.configuration.patch_size)
    expected = load_model(folder).coarse.networks()[0](tile)
    plans = json.loads((folder / "plans.json").read_text())
    plans["foreground_intensity_properties_by_modality"] = plans.pop("foreground_intensity_properties_per_channel")
    configuration = plans["configurations"]["3d_fullres"]
    arguments = configuration.pop("architecture")["arch_kwargs"]
    configuration |= {
        "UNet_class_name": "PlainConvUNet",
        "UNet_base_num_features": 4,
        "unet_max_num_features": 320,
        "n_conv_per_stage_encoder": arguments["n_conv_per_stage"],
        "n_conv_per_stage_decoder": arguments["n_conv_per_stage_decoder"],
        "num_pool_per_axis": [2, 2, 2],
        "pool_op_kernel_sizes": arguments["strides"],
        "conv_kernel_sizes": arguments["kernel_sizes"],
    }
    write_json(folder / "plans.json", plans)
    assert torch.equal(load_model(folder).coarse.networks()[0](tile), expected)


def test_a_model_for_another_modality_is_refused():
    folder = stock_model("3d_fullres", "SimpleITKIO", [3.0, 2.5, 2.5])
    write_json(
        folder / "dataset.json", json.loads((folder / "dataset.json").read_text()) | {"channel_names": {"0": "T2"}}
    )
    with pytest.raises(InputError, match="a model for T2"):
        load_model(folder)


@pytest.mark.parametrize("spacing", [[3.0, 2.5, 2.5], [2.0, 4.0, 3.1], [10.0, 3.0, 3.0], [2.0, 2.0, 9.0]])
def test_our_preprocessing_is_nnunets(spacing):
    model, ct = load_model(stock_model("3d_fullres", "SimpleITKIO", spacing)), toy_case(7).ct
    ct.array[:3] = 0  # which nnU-Net crops
    assert stock.has_default_preprocessing(model.coarse.info)
    ours = stock.preprocess(model.coarse.info, model.dataset_json, ct, "LPS", HOST)
    theirs = stock._through_nnunet(model.coarse.info, model.dataset_json, ct)
    assert ours.grid.matches(theirs.grid)
    assert np.abs(ours.array - theirs.array).max() < 1e-3


def test_an_orientation_is_asked_for_and_then_stays_with_the_package(tmp_path):
    folder = stock_model("3d_fullres", "SimpleITKIO", [3.0, 2.5, 2.5])
    write_mask_folder(toy_case(7), tmp_path / "p")
    with pytest.raises(InputError, match="a wrong guess would swap left and right"):
        contour(tmp_path / "p", folder, tmp_path / "guessed")
    assert not (tmp_path / "guessed").exists()
    manifest = package(folder, tmp_path / "model.zip", orientation="RAS", scans=tmp_path / "p")
    assert manifest.proof.patients == 1
    (packaged,) = contour(tmp_path / "p", tmp_path / "model.zip", tmp_path / "packaged")
    (exact,) = contour(tmp_path / "p", folder, tmp_path / "exact", Options(orientation="RAS", exact=True))
    assert packaged.quality.models[0].digest == exact.quality.models[0].digest
    with pytest.raises(InputError, match="packaged for RAS"):
        contour(tmp_path / "p", tmp_path / "model.zip", tmp_path / "other", Options(orientation="LPS"))


def test_the_quick_way_gives_each_class_its_lead():
    logits = np.random.default_rng(0).normal(size=(5, 4, 4, 4)).astype(np.float32)
    for output, lead in zip((3, 0), stock.leads(logits, [3, 0]), strict=True):
        assert np.allclose(lead, logits[output] - np.delete(logits, output, 0).max(axis=0))


def test_int8_with_instance_norm_holds_in_a_tile_unlike_any_other():
    """A speck in an even tile is normalised far beyond any range that patients could calibrate."""
    stage = load_model(stock_model("3d_fullres", "SimpleITKIO", [3.0, 2.5, 2.5])).coarse
    tile = np.zeros(stage.info.patch, np.float32)
    tile[6:9, 10:13, 10:13] = 2
    (graph,) = int8.self_scaling(float_graphs(stage))
    assert graph[0].count(b'type="FakeQuantize"') > 5
    expected = stage.ensemble("cpu").logits(tile, 0)
    logits = CompiledEnsemble(lambda _: graph, 1, stage.info.patch, "int8").logits(tile, 0)
    assert np.abs(logits - expected).max() < 0.1 * np.abs(expected).max()
