"""Three small patients whose organs are blocks, so that overlaps and distances can be worked out by hand."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from pydicom import dcmread

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.evaluation.results import Evaluation
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.phantoms.export import write_export
from nnunet_pelvic.structures.protocol import Protocol


class Clinic:
    grid = Grid((20, 40, 48), (3.0, 2.0, 2.0), (-40.0, -30.0, 12.0))
    patients = ("MRN1001", "MRN1002", "MRN1003")
    markup = "=</script><b>$x$"
    protocol = Protocol.model_validate(
        {
            "name": "blocks",
            "structures": [
                {"name": "Bladder", "color": "#ff8000"},
                {"name": "Parotid_L", "color": "#123456", "open_ends": ["superior"]},
            ],
        }
    )

    def __init__(self, root: Path) -> None:
        self.root = root

    def block(self, start, size=(6, 10, 10)) -> Mask:
        return Mask(np.ones(size, bool), self.grid, tuple(start))

    def organs(self, patient: int = 0, shift: int = 0) -> dict[str, Mask]:
        """Each patient's organs lie elsewhere. A shift of n columns gives DSC 1 - n / 10."""
        return {
            "Bladder": self.block((2 + 3 * patient, 4, 4 + shift)),
            "LeftParotid": self.block((2 + 3 * patient, 22, 28 + shift)),
        }

    def case(self, name: str, masks: dict[str, Mask]) -> Case:
        """The CT is 100 HU in the bladder. The dose rises by 1 Gy a column."""
        ct = np.full(self.grid.shape, -100, np.int16)
        ct[:, -3:] = -1000
        ct[next(iter(masks.values())).box] = 100
        dose = np.broadcast_to(np.arange(48, dtype=np.float32), self.grid.shape).copy()
        structures = tuple(Structure(roi, mask) for roi, mask in masks.items())
        return Case(name, Volume(ct, self.grid), structures, Volume(dose, self.grid))

    def masks(self, folder: str, masks: dict[str, Mask], *, scan: bool = False) -> Path:
        path = self.root / folder
        (path / "masks").mkdir(parents=True)
        for name, mask in masks.items():
            write_volume(Volume(mask.to_array(), mask.grid), path / "masks" / f"{name}.nii.gz")
        if scan:
            case = self.case(path.name, masks)
            write_volume(case.ct, path / "ct.nii.gz")
            write_volume(case.dose, path / "dose.nii.gz")
        return path

    def cohort(self, folder: str, shift: int = 0, *, scan: bool = False) -> Path:
        for number, name in enumerate(self.patients):
            self.masks(f"{folder}/{name}", self.organs(number, shift), scan=scan)
        return self.root / folder

    def dicom(self, folder: str, masks: dict[str, Mask], **header: str) -> Path:
        """`header` is set in the structure set."""
        export = write_export(self.case(Path(folder).name, masks), self.root / folder)
        if header:
            structure_set = dcmread(file := next(export.glob("RS*")))
            structure_set.update(header)
            structure_set.save_as(file)
        return export

    def rtstruct(self, export: Path, file: str, masks: dict[str, Mask], *, add: bool = False) -> Path:
        """As this program delivers it."""
        case = find_cases(export).cases[0]
        structures = [Structure(*item) for item in masks.items()]
        write_structure_set(
            self.root / file, case.series, structures, add_to=case.structure_set_file() if add else None
        )
        return self.root / file

    def labels(self, file: str, masks: dict[str, Mask]) -> Path:
        (path := self.root / file).parent.mkdir(parents=True, exist_ok=True)
        labels = sum(mask.to_array() * np.uint8(value) for value, mask in enumerate(masks.values(), 1))
        write_volume(Volume(labels, self.grid), path)
        return path

    def text(self, file: str, text: str) -> Path:
        (self.root / file).write_text(text, encoding="utf-8")
        return self.root / file

    def quality(self, folder: str, protocol: Protocol | None, **keys: object) -> None:
        """What `contour` leaves beside a prediction."""
        definition = protocol and protocol.model_dump(mode="json")
        content = {"protocol": "blocks", "protocol_definition": definition, "flags": [], "structures": {}, **keys}
        self.text(f"{folder}/quality.json", json.dumps(content))

    def score(self, reference, *predictions, **options) -> Evaluation:
        return evaluate(
            reference, predictions, self.root / "out", **{"metrics_only": True, "overwrite": True, **options}
        )

    def rows(self, file: str | Path = "out/metrics.csv") -> list[dict[str, str]]:
        return list(csv.DictReader((self.root / file).read_text("utf-8-sig").splitlines()))


@pytest.fixture
def clinic(tmp_path) -> Clinic:
    return Clinic(tmp_path)


@pytest.fixture(scope="module")
def shared_clinic(tmp_path_factory) -> Clinic:
    return Clinic(tmp_path_factory.mktemp("clinic"))


@pytest.fixture(scope="module")
def study(shared_clinic) -> Clinic:
    """DICOM references, a model that is one column off, and one that is three off and has lost a patient."""
    clinic = shared_clinic
    for number, name in enumerate(clinic.patients):
        odd = {clinic.markup: clinic.block((12, 4, 30))}
        export = clinic.dicom(f"ref/{name}", clinic.organs(number) | odd | {f"PTV_{name}": clinic.block((1, 1, 1))})
        clinic.rtstruct(export, f"near/{name}/RS.dcm", clinic.organs(number, 1) | odd)
    shutil.rmtree(clinic.cohort("far", 3) / "MRN1003")
    return clinic
