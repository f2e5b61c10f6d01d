"""An archive that lists objects which it cannot send."""

from collections import Counter
from copy import deepcopy

import pytest
from pydicom import Dataset, dcmread
from pydicom.uid import RTPlanStorage, generate_uid
from pynetdicom import AE, build_context, evt

from nnunet_pelvic.service.pull import FIND, MOVE, PullConfig, pull

LEVELS = {"STUDY": "StudyInstanceUID", "SERIES": "SeriesInstanceUID", "IMAGE": "SOPInstanceUID"}


class Archive:
    """It gives up a whole request at the first of `stuck`, by a status or by breaking off."""

    def __init__(self, clinic):
        self.clinic, self.stuck, self.breaks_off = clinic, [], False
        self.objects = list(map(dcmread, clinic.export("A1", structures=True).iterdir()))
        entity = AE("ARCHIVE")
        entity.add_supported_context(FIND)
        entity.add_supported_context(MOVE)
        handlers = [(evt.EVT_C_FIND, self.find), (evt.EVT_C_MOVE, self.move)]
        entity.start_server(("127.0.0.1", clinic.peer_port), block=False, evt_handlers=handlers)
        clinic.stack.callback(entity.shutdown)

    def first(self, modality):
        return next(dataset for dataset in self.objects if dataset.Modality == modality)

    def add_plan(self):
        plan = deepcopy(self.first("RTSTRUCT"))
        plan.update({"Modality": "RTPLAN", "SOPClassUID": RTPlanStorage, "SeriesInstanceUID": "1.2.3"})
        plan.SOPInstanceUID = generate_uid()
        self.objects.insert(0, plan)
        return plan

    def matches(self, query):
        keys = [key for key in LEVELS.values() if query.get(key)]
        return [dataset for dataset in self.objects if all(dataset.get(key) in query.get(key) for key in keys)]

    def find(self, event):
        level = LEVELS[event.identifier.QueryRetrieveLevel]
        for dataset in {dataset.get(level): dataset for dataset in self.matches(event.identifier)}.values():
            answer = Dataset()
            answer.update({key: dataset.get(key) for key in ("PatientID", "Modality", level)})
            yield 0xFF00, answer

    def move(self, event):
        wanted = self.matches(event.identifier)
        yield "127.0.0.1", self.clinic.port, {"contexts": [build_context(wanted[0].SOPClassUID)]}
        yield len(wanted)
        for dataset in wanted:
            if any(dataset is stuck for stuck in self.stuck):
                if self.breaks_off:
                    event.assoc.abort()
                yield 0xA702, None
                return
            yield 0xFF00, dataset

    def pull(self):
        config = PullConfig(archive=f"ARCHIVE@127.0.0.1:{self.clinic.peer_port}", port=self.clinic.port, min_free_gb=0)
        (result,) = pull(["A1"], self.clinic.folder / "cohort", config)
        return result.problem, Counter(dcmread(file).Modality for file in result.folder.glob("*"))


@pytest.fixture
def archive(clinic):
    return Archive(clinic)


@pytest.mark.parametrize("breaks_off", [False, True])
def test_a_plan_that_cannot_be_exported_costs_only_itself(archive, breaks_off):
    archive.add_plan()
    archive.stuck, archive.breaks_off = [archive.add_plan()], breaks_off
    problem, published = archive.pull()
    assert published == {"CT": 12, "RTSTRUCT": 1, "RTDOSE": 1, "RTPLAN": 1}
    assert "1 RTPLAN" in problem and "no beams" in problem and "port " not in problem.replace("export", "")


def test_a_ct_that_lacks_a_slice_is_kept_back_until_it_is_whole(archive):
    archive.stuck = [[dataset for dataset in archive.objects if dataset.Modality == "CT"][5]]
    assert archive.pull()[1] == {"RTSTRUCT": 1, "RTDOSE": 1}
    archive.stuck = []
    assert archive.pull() == ("", {"CT": 12, "RTSTRUCT": 1, "RTDOSE": 1})
    assert [entry.name for entry in (archive.clinic.folder / "cohort").iterdir()] == ["A1"]
