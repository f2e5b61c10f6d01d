"""The quality page as a DICOM Secondary Capture image, in the study of its structure set."""

from pathlib import Path

from PIL import Image
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian, SecondaryCaptureImageStorage, generate_uid

from nnunet_pelvic.dicom.structure_set_header import item

COPIED = (
    "SpecificCharacterSet", "PatientName", "PatientID", "IssuerOfPatientID", "PatientBirthDate", "PatientSex",
    "StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "StudyDescription", "AccessionNumber",
    "ReferringPhysicianName", "Manufacturer", "ManufacturerModelName", "SoftwareVersions", "SeriesDate", "SeriesTime",
    "InstanceCreationDate", "InstanceCreationTime",
)  # fmt: skip
SERIES_NUMBER = 9001  # after the scanner's own


def page_object(picture: Path, structure_set: Dataset) -> Dataset:
    """Its UIDs follow from the structure set's, so that a second delivery sends the same object."""
    with Image.open(picture) as image:
        pixels = image.convert("RGB")
    page = item(
        SOPClassUID=SecondaryCaptureImageStorage,
        SOPInstanceUID=generate_uid(entropy_srcs=["page", structure_set.SOPInstanceUID]),
        SeriesInstanceUID=generate_uid(entropy_srcs=["series of the page", structure_set.SOPInstanceUID]),
        Modality="OT",
        ConversionType="SYN",
        ImageType=["DERIVED", "SECONDARY"],
        SeriesDescription="Auto-contours: what to check first",
        SeriesNumber=SERIES_NUMBER,
        InstanceNumber=1,
        Laterality="",
        PatientOrientation="",
        BurnedInAnnotation="YES",
        SamplesPerPixel=3,
        PhotometricInterpretation="RGB",
        PlanarConfiguration=0,
        Rows=pixels.height,
        Columns=pixels.width,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
    )
    for keyword in COPIED:
        if keyword in structure_set:
            page.add(structure_set[keyword])
    page.add_new("PixelData", "OB", pixels.tobytes())
    page.file_meta = FileMetaDataset()
    page.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    return page
