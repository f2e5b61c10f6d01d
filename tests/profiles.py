"""Profiles straight from contours, and a stand-in for a network that draws what a test tells it to."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from nnunet_pelvic.case import Case
from nnunet_pelvic.geometry.body import body_mask
from nnunet_pelvic.geometry.tissues import tissues
from nnunet_pelvic.geometry.volume import Mask, Volume
from nnunet_pelvic.inference.segment import Segmenter, Sighting
from nnunet_pelvic.model.prediction import Field
from nnunet_pelvic.model.profile import Profile, TrainingPatient, measure, summarise
from nnunet_pelvic.model.trained import Model
from nnunet_pelvic.structures.codes import code_table
from nnunet_pelvic.structures.dataset_info import DatasetInfo
from nnunet_pelvic.structures.matching import protocol_masks
from nnunet_pelvic.structures.protocol import Protocol


def profile_of(cases: Iterable[Case], protocol: Protocol) -> Profile:
    patients = []
    for case in cases:
        masks = protocol_masks(case.structures, protocol, case.ct.grid, outline=False).masks
        body = body_mask(case.ct)
        measurements = {name: measure(protocol[name], masks, body) for name in masks}
        patients.append(TrainingPatient(measurements, (), case.ct.grid.spacing, None, 0.0, tissues(case.ct, body)))
    return summarise(protocol, patients)


def with_protocol(model: Model, protocol: Protocol, profile: Profile) -> Model:
    """`model`'s networks do not fit the result, which is for `Drawing`."""
    info = DatasetInfo(digest="0", protocol=protocol, codes=code_table(protocol), cases={})
    return replace(model, dataset_json=info.to_dataset_json(), profile=profile)


@dataclass(frozen=True)
class Drawing(Segmenter):
    """Finds exactly `masks`."""

    masks: Mapping[str, Mask] = field(default_factory=dict)

    def __call__(self, ct: Volume, body: Mask, cuts: object = None) -> Iterator[Sighting]:
        for spec in self.model.protocol.parts_first:
            if spec.name in self.masks:
                mask = self.masks[spec.name]
                yield Sighting(spec.name, Field(Volume(np.where(mask.to_array(), 8, -8).astype(np.float32), mask.grid)))
            elif not spec.outline:
                yield Sighting(spec.name, None)
