"""A synthetic patient as Eclipse would export it."""

import zlib
from copy import deepcopy
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from pydicom import Dataset, dcmread
from pydicom.dataset import FileMetaDataset
from pydicom.tag import Tag
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, RTDoseStorage, RTPlanStorage, generate_uid

from nnunet_pelvic import __version__
from nnunet_pelvic.case import Case
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.structure_set_header import item
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.files import new_folder
from nnunet_pelvic.geometry.volume import Volume

# Image Orientation (Patient) of an axial slice in each position.
POSITIONS = {
    "HFS": (1, 0, 0, 0, 1, 0),
    "HFP": (-1, 0, 0, 0, -1, 0),
    "FFS": (-1, 0, 0, 0, 1, 0),
    "FFP": (1, 0, 0, 0, -1, 0),
    "HFDL": (0, -1, 0, 1, 0, 0),
    "HFDR": (0, 1, 0, -1, 0, 0),
    "FFDL": (0, 1, 0, 1, 0, 0),
    "FFDR": (0, -1, 0, -1, 0, 0),
}
LOWEST_HU = -1024


def write_export(case: Case, folder: Path, *, position: str = "HFS", structures: bool = True) -> Path:
    """Write ``CT.<uid>.dcm`` files and, with `structures`, ``RS.<uid>.dcm`` and ``RD.<uid>.dcm``. Returns `folder`.

    `position` changes how the pixels are stored; the anatomy and the couch keep their patient coordinates.
    The same CT in the same position always gets the same UIDs.
    """
    if position not in POSITIONS:
        raise InputError(f"{position!r} is not a patient position. Choose one of {', '.join(POSITIONS)}.")
    if case.ct is None:
        raise InputError(f"{case.name} has no CT, so it cannot be exported.")
    along_row, along_column = np.reshape(POSITIONS[position], (2, 3))
    axes = np.cross(along_row, along_column), along_column, along_row
    study = _study(case.name, f"{position} {case.ct.grid} {zlib.crc32(case.ct.array.tobytes())}")
    with new_folder(folder) as partial:
        _write_ct(case.ct.reoriented(axes), study, position, partial)
        if structures and case.structures:
            series, path = CtSeries.from_files(sorted(partial.iterdir())), partial / "RS.dcm"
            write_structure_set(path, series, case.structures, label="SYNTHETIC")
            path.rename(partial / f"RS.{dcmread(path, specific_tags=['SOPInstanceUID']).SOPInstanceUID}.dcm")
        if structures and case.dose is not None:
            _write_dose(case.dose.reoriented(axes), study, partial)
    return folder


def _uid(*sources: object) -> str:
    return generate_uid(entropy_srcs=[repr(sources)])


def _decimals(values: ArrayLike) -> list[str]:
    return [f"{value + 0.0:.10g}" for value in np.ravel(values).round(6)]


def _study(name: str, content: str) -> Dataset:
    return item(
        SpecificCharacterSet="ISO_IR 192", PatientName="SYNTHETIC^PHANTOM", PatientID=name,
        PatientBirthDate="", PatientSex="O", QualityControlSubject="YES",
        StudyInstanceUID=_uid(name, content), StudyDate="20200101", StudyTime="120000", StudyID="1",
        StudyDescription="Synthetic phantom, not a patient", AccessionNumber="", ReferringPhysicianName="",
        FrameOfReferenceUID=_uid(name, content, "frame"), PositionReferenceIndicator="",
        Manufacturer="nnunet-pelvic", SoftwareVersions=__version__,
    )  # fmt: skip


def _images(study: Dataset, volume: Volume, sop_class: str, modality: str) -> Dataset:
    """What CT and dose have in common."""
    grid, series = volume.grid, deepcopy(study)
    series.update(item(
        SOPClassUID=sop_class, Modality=modality, SeriesInstanceUID=_uid(study.StudyInstanceUID, modality),
        SeriesDescription=f"Synthetic {modality}", SliceThickness=_decimals(grid.spacing[0]),
        ImageOrientationPatient=_decimals([grid.axes[2], grid.axes[1]]), PixelSpacing=_decimals(grid.spacing[1:]),
        Rows=grid.shape[1], Columns=grid.shape[2], SamplesPerPixel=1, PixelRepresentation=0,
        PhotometricInterpretation="MONOCHROME2", BitsAllocated=16, BitsStored=16, HighBit=15,
    ))  # fmt: skip
    return series


def _save(image: Dataset, number: int, corner: ArrayLike, pixels: bytes, folder: Path, prefix: str) -> None:
    image.SOPInstanceUID, image.InstanceNumber = _uid(image.SeriesInstanceUID, number), number
    image.ImagePositionPatient = _decimals(corner)
    image.add_new("PixelData", "OW", pixels)
    image.file_meta = FileMetaDataset()
    image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    image.save_as(folder / f"{prefix}.{image.SOPInstanceUID}.dcm", enforce_file_format=True)


def _write_ct(ct: Volume, study: Dataset, position: str, folder: Path) -> None:
    image = _images(study, ct, CTImageStorage, "CT")
    image.update(item(
        ImageType=["ORIGINAL", "PRIMARY", "AXIAL"], SeriesNumber=1, AcquisitionNumber=1, KVP=120,
        PatientPosition=position, BodyPartExamined="WHOLEBODY", RescaleIntercept=LOWEST_HU, RescaleSlope=1,
    ))  # fmt: skip
    for k, plane in enumerate(ct.array):
        pixels = (plane.astype(np.int32) - LOWEST_HU).clip(0).astype("<u2").tobytes()
        _save(image, k + 1, ct.grid.to_patient((k, 0, 0)), pixels, folder, "CT")


def _write_dose(dose: Volume, study: Dataset, folder: Path) -> None:
    image, plan = _images(study, dose, RTDoseStorage, "RTDOSE"), Dataset()
    plan.ReferencedSOPClassUID, plan.ReferencedSOPInstanceUID = RTPlanStorage, _uid(study.StudyInstanceUID, "plan")
    gy_per_unit = round(float(dose.array.max()) / 65000 + 1e-6, 6)
    image.update(item(
        SeriesNumber=3, OperatorsName="", NumberOfFrames=dose.grid.shape[0],
        FrameIncrementPointer=Tag("GridFrameOffsetVector"), GridFrameOffsetVector=_decimals(dose.grid.planes),
        DoseUnits="GY", DoseType="PHYSICAL", DoseSummationType="PLAN", DoseGridScaling=gy_per_unit,
        ReferencedRTPlanSequence=[plan],
    ))  # fmt: skip
    _save(image, 1, dose.grid.origin, (dose.array / gy_per_unit).round().astype("<u2").tobytes(), folder, "RD")
