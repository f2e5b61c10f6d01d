"""Three small patients whose organs are blocks, so that overlaps and distances can be worked out by hand."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from nnunet_pelvic.case import Case, Structure
from nnunet_pelvic.geometry.grid import Grid
from nnunet_pelvic.geometry.image_files import write_volume
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.phantoms.export import write_export


class Clinic:
    grid = Grid((20, 40, 48), (3.0, 2.0, 2.0), (-40.0, -30.0, 12.0))
    patients = ("MRN1001", "MRN1002", "MRN1003")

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

    def dicom(self, folder: str, masks: dict[str, Mask]) -> Path:
        return write_export(self.case(Path(folder).name, masks), self.root / folder)


@pytest.fixture
def clinic(tmp_path) -> Clinic:
    return Clinic(tmp_path)


@pytest.fixture(scope="module")
def shared_clinic(tmp_path_factory) -> Clinic:
    return Clinic(tmp_path_factory.mktemp("clinic"))


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def tab(browser):
    """A page that fails its test on a script error, or on any request for more than the file itself."""
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on(
        "request",
        lambda request: (
            request.is_navigation_request() or request.url[:5] in ("data:", "blob:") or faults.append(request.url)
        ),
    )
    yield page
    page.context.close()
    assert not faults
