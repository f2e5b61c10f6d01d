"""Small DICOM exports, written here with plain pydicom so that they owe nothing to the product's own writers."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pytest
from pydicom import Dataset, FileMetaDataset, uid


def make_dataset(**values: object) -> Dataset:
    dataset = Dataset()
    dataset.update(values)
    return dataset


class Export:
    """One patient. `hu` is stored as it is, slice by slice, and `squares` are outlines in patient coordinates."""

    dataset = staticmethod(make_dataset)

    def __init__(self, patient="P1", z=(0, 3, 6, 9, 12), orientation=(1, 0, 0, 0, 1, 0), corner=(-10, -6), **common):
        self.common = {
            "PatientID": patient,
            "StudyInstanceUID": uid.generate_uid(),
            "FrameOfReferenceUID": uid.generate_uid(),
        } | common
        self.series, self.z = uid.generate_uid(), list(z)
        self.hu = np.random.default_rng(len(z)).integers(-1000, 2000, (len(z), 8, 12))
        self.slices = [
            self.instance(
                "CT",
                uid.CTImageStorage,
                SeriesInstanceUID=self.series,
                SeriesNumber=2,
                InstanceNumber=k + 1,
                ImageType=["ORIGINAL", "PRIMARY", "AXIAL"],
                PatientPosition="HFS",
                ImagePositionPatient=[*corner, height],
                ImageOrientationPatient=list(orientation),
                PixelSpacing=[2, 1.5],
                Rows=8,
                Columns=12,
                SamplesPerPixel=1,
                PhotometricInterpretation="MONOCHROME2",
                BitsAllocated=16,
                BitsStored=16,
                HighBit=15,
                PixelRepresentation=0,
                RescaleSlope=1,
                RescaleIntercept=-1024,
                PixelData=(self.hu[k] + 1024).astype("<u2").tobytes(),
            )
            for k, height in enumerate(z)
        ]

    def instance(self, modality: str, sop_class: str, **values: object) -> Dataset:
        identity = {"Modality": modality, "SOPClassUID": sop_class, "SOPInstanceUID": uid.generate_uid()}
        dataset = make_dataset(**(self.common | identity | values))
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        return dataset

    @staticmethod
    def contour(points, kind="CLOSED_PLANAR") -> Dataset:
        data = [f"{value:.6f}" for value in np.ravel(points)]
        return make_dataset(ContourGeometricType=kind, NumberOfContourPoints=len(points), ContourData=data)

    def squares(self, heights=None, half=3.2) -> list[Dataset]:
        """With the defaults, each holds 3 rows of 4 voxel centres."""
        corners = half * np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])
        return [self.contour([(x, y, z) for x, y in corners]) for z in heights or self.z[1:3]]

    def structure_set(self, rois=None, **values: object) -> Dataset:
        rois = [("Bladder", self.squares())] if rois is None else rois
        frame = self.common["FrameOfReferenceUID"]
        images = [
            make_dataset(ReferencedSOPClassUID=s.SOPClassUID, ReferencedSOPInstanceUID=s.SOPInstanceUID)
            for s in self.slices
        ]
        series = make_dataset(SeriesInstanceUID=self.series, ContourImageSequence=images)
        studies = [make_dataset(RTReferencedSeriesSequence=[series])]
        return self.instance(
            "RTSTRUCT",
            uid.RTStructureSetStorage,
            SeriesInstanceUID=uid.generate_uid(),
            ReferencedFrameOfReferenceSequence=[
                make_dataset(FrameOfReferenceUID=frame, RTReferencedStudySequence=studies)
            ],
            StructureSetROISequence=[
                make_dataset(ROINumber=n, ROIName=name, ReferencedFrameOfReferenceUID=frame)
                for n, (name, _) in enumerate(rois, 1)
            ],
            ROIContourSequence=[
                make_dataset(ReferencedROINumber=n, ROIDisplayColor=[n, 2, 3], ContourSequence=contours)
                for n, (_, contours) in enumerate(rois, 1)
            ][::-1],
            **values,
        )

    def plan_and_dose(self, label: str, gray: int, **values: object) -> tuple[Dataset, Dataset]:
        plan = self.instance("RTPLAN", uid.RTPlanStorage, RTPlanLabel=label, **values)
        grid = {element.keyword: element.value for element in self.slices[0] if element.tag.group == 0x28}
        dose = self.instance(
            "RTDOSE",
            uid.RTDoseStorage,
            **grid,
            ImagePositionPatient=[0, 0, 0],
            ImageOrientationPatient=[1, 0, 0, 0, 1, 0],
            NumberOfFrames=2,
            GridFrameOffsetVector=[0, 3],
            DoseUnits="GY",
            DoseSummationType="PLAN",
            DoseGridScaling=1,
            ReferencedRTPlanSequence=[make_dataset(ReferencedSOPInstanceUID=plan.SOPInstanceUID)],
            PixelData=np.full((2, 8, 12), gray, "<u2").tobytes(),
        )
        return plan, dose

    def save(self, folder: Path, *others: Dataset, ct: bool = True) -> list[Path]:
        """Write the slices and then `others`, and return their files."""
        folder.mkdir(parents=True, exist_ok=True)
        files = []
        for dataset in [*(self.slices if ct else ()), *others]:
            files.append(folder / f"{dataset.Modality}.{dataset.SOPInstanceUID}.dcm")
            dataset.save_as(files[-1], enforce_file_format=True)
        return files


@pytest.fixture
def new_export() -> Callable[..., Export]:
    return Export


@pytest.fixture
def export() -> Export:
    return Export()
