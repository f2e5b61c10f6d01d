"""What the report and the review page share: templates, colours, and keeping patients' names out."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from math import isinf, isnan
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from nnunet_pelvic import __version__
from nnunet_pelvic.cohort.find import CaseSource
from nnunet_pelvic.structures.names import organ_named

# Bright enough for a CT, and dark enough for paper.
STRUCTURE_COLORS = (
    "#f28e1c", "#2fb5f0", "#3dbb54", "#f0509b", "#d9bb00", "#a279f2", "#ee4035", "#16bfae", "#b9834f", "#5b7ff5",
    "#9cc42b", "#e08cd8",
)  # fmt: skip
SHORTEST_IDENTIFIER = 3


def structure_colors(names: Sequence[str]) -> dict[str, str]:
    return {name: STRUCTURE_COLORS[i % len(STRUCTURE_COLORS)] for i, name in enumerate(names)}


class Redactor:
    """Takes the patients' names, IDs and folder names out of ROI names, where people sometimes type them."""

    def __init__(self, sources: Iterable[CaseSource]) -> None:
        words = set()
        for source in sources:
            person = str(source.series.header.get("PatientName", "")) if source.series else ""
            words |= {source.name, source.patient_key, *re.split(r"[\^=,\s]+", person)}
        telling = sorted((word for word in words if len(word) >= SHORTEST_IDENTIFIER), key=len, reverse=True)
        choices = "|".join(re.escape(word) for word in telling if not organ_named(word)) or "(?!)"
        self._pattern = re.compile(rf"(?<![^\W_])(?:{choices})(?![^\W_])", re.IGNORECASE)

    def __call__(self, roi: str) -> str:
        return roi if organ_named(roi) else self._pattern.sub("…", roi)


def _number(value: float | None, decimals: int = 2, signed: bool = False) -> str:
    if value is None or isnan(value):
        return "\N{EN DASH}"
    text = f"{value:{'+' if signed else '-'}z.{decimals}f}"
    return (text.replace("inf", "∞") if isinf(value) else text).replace("-", "\N{MINUS SIGN}")


@cache
def _environment() -> Environment:
    loader = FileSystemLoader([Path(__file__).parent / room / "templates" for room in ("report", "review")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["number"] = _number
    environment.filters["p_value"] = lambda p: "<0.001" if p < 0.001 else f"{p:.3f}"
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def write_page(template: str, path: Path, **content: object) -> None:
    """Every value is escaped, and the page's own policy lets it load nothing from anywhere."""
    with path.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(_environment().get_template(template).generate(version=__version__, **content))
