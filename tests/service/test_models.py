"""The node with a trained model in place of the light contourer."""

import pytest
from pydicom import dcmread

from nnunet_pelvic.errors import InputError
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.service.node import running
from tests.toy import toy_case


def test_a_series_comes_back_contoured_and_another_site_is_set_aside(tps, trained, tmp_path):
    with running(tps.config(model=trained.model)):
        for name, case in (("usual", toy_case(7)), ("larger", toy_case(8, scale=2))):
            files = write_export(case, tmp_path / name, structures=False).iterdir()
            tps.send(sorted(map(dcmread, files), key=lambda image: image.InstanceNumber))
        tps.job("sent")
        tps.job("set aside", "body site")
    (structure_set,) = tps.received
    assert [roi.ROIName for roi in structure_set.StructureSetROISequence] == [
        "Ball_L",
        "Ball_R",
        "Balls",
        "Tube",
        "External",
    ]
    assert all(roi.ContourSequence for roi in structure_set.ROIContourSequence)


def test_a_bad_model_stops_the_start(tps, tmp_path):
    with pytest.raises(InputError, match="not a model folder"), running(tps.config(model=tmp_path)):
        pass
