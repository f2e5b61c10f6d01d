"""The two papers' figures, for the structures that they share with an evaluation."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nnunet_pelvic.evaluation.naming import meaning


@dataclass(frozen=True)
class Published:
    """One study's figures for one structure. Each metric has its mean, and its SD where the paper gives one."""

    study: str
    source: str
    metrics: dict[str, list[float]]


def published_values(structures: Sequence[str]) -> dict[str, list[Published]]:
    """For each of these ROI names that a paper has figures for, those figures."""
    studies = tomllib.loads(Path(__file__).with_name("published.toml").read_text("utf-8"))["studies"]
    found = {
        name: [
            Published(study["name"], study["description"], metrics)
            for study in studies
            for theirs, metrics in study["structures"].items()
            if meaning(theirs) == meaning(name)
        ]
        for name in structures
    }
    return {name: values for name, values in found.items() if values}
