"""``nnunet-pelvic`` with the body outline in place of a trained model."""

from nnunet_pelvic.case import Structure
from nnunet_pelvic.cli import main
from nnunet_pelvic.dicom.ct import CtSeries
from nnunet_pelvic.dicom.write_structure_set import write_structure_set
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.service import node


def outline(images, model, output):
    """The model's name becomes the label, so that a test can tell which was chosen."""
    series = CtSeries.from_files(sorted(images.glob("*.dcm")))
    body = Structure("Body", body_mask(series.volume()), kind="EXTERNAL")
    write_structure_set(output / images.name / "rtstruct.dcm", series, [body], label=model.name)


if __name__ == "__main__":
    node.model_contourer = lambda config: outline
    main()
