"""Whether a series is whole. DICOM has no message for that, so every sign that it is not counts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise

from nnunet_pelvic.dicom.gaps import WIDE_GAP, missing_slices
from nnunet_pelvic.geometry.grid import POSITION_TOLERANCE_MM

MIN_SLICES = 8


@dataclass(frozen=True)
class Slice:
    """What the queue keeps of one CT object. Nothing here identifies a patient.

    Attributes:
        series: A digest of the patient and the series.
        name: A digest of the SOP Instance UID.
        content: A digest of the pixel values and their place; empty if they could not be read.
        position: Along the slice's normal, in mm; None for a localiser or a reformat.
        announced: How many images the header says there are.
        stored: Whether it is on the disk.
    """

    series: str
    name: str
    content: str = ""
    number: int | None = None
    position: float | None = None
    thickness: float | None = None
    announced: int | None = None
    frames: int = 1
    stored: bool = False


def planes(slices: Sequence[Slice]) -> list[Slice]:
    """One slice for each position, in order."""
    stack = sorted((s for s in slices if s.position is not None), key=lambda s: s.position or 0)
    return stack[:1] + [b for a, b in pairwise(stack) if _distance(a, b) > POSITION_TOLERANCE_MM]


def _distance(a: Slice, b: Slice) -> float:
    return (b.position or 0) - (a.position or 0)


def _numbered_through(slices: Sequence[Slice]) -> bool:
    numbers = sorted(s.number for s in slices if s.number is not None)
    return len(numbers) == len(slices) and all(b - a == 1 for a, b in pairwise(numbers))


def missing(slices: Sequence[Slice]) -> str | None:
    """Proof that slices are missing, if there is any."""
    owed = sum(not s.stored for s in slices)
    if owed:
        return f"{owed} of its slices were refused, cut off or deleted"
    stack = [s for s in planes(slices) if s.frames == 1]  # `contour` judges the frames within an object
    gap = missing_slices([s.position or 0 for s in stack], [s.number for s in stack], [s.thickness for s in stack])
    if gap or _numbered_through(slices):
        return gap
    # An export may be thinned out on purpose, but here the slices between may be with a second sender.
    for a, b in pairwise(stack):
        thickness = max(a.thickness or 0, b.thickness or 0)
        if thickness and _distance(a, b) > WIDE_GAP * thickness:
            return f"there is a gap of {_distance(a, b):.4g} mm between slices {thickness:g} mm thick"
    return None


def beyond(slices: Sequence[Slice], used: Collection[str]) -> int:
    """How many planes lie past the ends of the slices named in `used`, and so are no second pass over them."""
    heights = [s.position or 0 for s in planes([s for s in slices if s.name in used])]
    reach = max((b - a for a, b in pairwise(heights)), default=0) - POSITION_TOLERANCE_MM
    others = [s.position or 0 for s in planes(slices) if s.name not in used]
    return sum(not heights[0] - reach < height < heights[-1] + reach for height in others if height not in heights)


def doubt(slices: Sequence[Slice], *, interrupted: bool) -> str | None:
    """A reason to think that the series may go on beyond its ends. A person can overrule it."""
    announced = max(s.announced or 0 for s in slices)
    numbers = {s.number for s in slices if s.number is not None}
    if announced > len(slices):
        return f"its headers announce {announced} images, and {len(slices)} have come"
    if len(slices) == 1 and slices[0].frames > 1:
        return None
    if interrupted:
        return "its transfer broke off, and has not been repeated"
    if len(numbers) > 1 and min(numbers) > 1:
        return f"its first image has the number {min(numbers)}"
    absent = max(numbers) - min(numbers) + 1 - len(numbers) if numbers else 0
    if absent:
        return f"{absent} image numbers are missing"
    if sum(s.frames for s in planes(slices)) < MIN_SLICES:
        return f"it has fewer than {MIN_SLICES} slices"
    return None
