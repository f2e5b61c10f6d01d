"""What the report and the review page share: templates and colours."""

from collections.abc import Sequence
from functools import cache
from math import isinf, isnan
from pathlib import Path

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from nnunet_pelvic import __version__
from nnunet_pelvic.structures.protocol import Protocol

BRIGHTNESS = (0.299, 0.587, 0.114)
USABLE_BRIGHTNESS = (105, 185)  # of 255: bright enough for a CT, and dark enough for paper
LEAST_CHROMA = 120
FIRST_COLOR = (242, 142, 28)


def structure_colors(names: Sequence[str], protocol: Protocol | None = None) -> dict[str, str]:
    """The protocol's colours. Each other structure gets the one that is least like all those in use."""
    given = {spec.name: spec.color for spec in protocol.structures if spec.color} if protocol else {}
    colors = {name: given[name] for name in names if name in given}
    cube = np.stack(np.meshgrid(*[np.arange(15, 256, 20)] * 3), axis=-1).reshape(-1, 3)
    brightness = cube @ BRIGHTNESS
    usable = (brightness >= USABLE_BRIGHTNESS[0]) & (brightness <= USABLE_BRIGHTNESS[1])
    choices = cube[usable & (np.ptp(cube, axis=1) >= LEAST_CHROMA)]
    for name in names:
        if not colors:
            colors[name] = FIRST_COLOR
        if name not in colors:
            distances = np.linalg.norm(choices[:, None] - np.array(list(colors.values())), axis=2)
            colors[name] = tuple(choices[distances.min(axis=1).argmax()].tolist())
    return {name: "#" + bytes(colors[name]).hex() for name in names}


def _number(value: float | None, decimals: int = 2, signed: bool = False) -> str:
    if value is None or isnan(value):
        return "\N{EN DASH}"
    text = f"{value:{'+' if signed else '-'}z.{decimals}f}"
    return (text.replace("inf", "∞") if isinf(value) else text).replace("-", "\N{MINUS SIGN}")


@cache
def _environment() -> Environment:
    rooms = ("report", "review", "monitoring")
    loader = FileSystemLoader([Path(__file__).parent / room / "templates" for room in rooms])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters["number"] = _number
    environment.filters["p_value"] = lambda p: "<0.001" if p < 0.001 else f"{p:.3f}"
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment


def write_page(template: str, path: Path, **content: object) -> None:
    """Every value is escaped, and the page's own policy lets it load nothing from anywhere."""
    with path.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(_environment().get_template(template).generate(version=__version__, **content))
