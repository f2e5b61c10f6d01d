"""The node's trained models, loaded once."""

import json
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_pelvic.model.identity import Identity
from nnunet_pelvic.service.config import NodeConfig, Setup
from nnunet_pelvic.structures.loading import load_template
from nnunet_pelvic.structures.sources import require_known_sources

log = logging.getLogger(__name__)

ModelKey = tuple[Path, Path | str | None]
Contourer = Callable[[Path, Setup, Path], Sequence[str] | None]
"""Takes a series' folder, a setup and an output folder; writes ``<output>/<case>/rtstruct.dcm``; returns flags."""


class LoadedModels:
    """Everything is loaded and checked at once, so that a bad model, template or device stops the start."""

    def __init__(self, config: NodeConfig) -> None:
        from nnunet_pelvic.inference.contour import Options, load_models
        from nnunet_pelvic.inference.loading import load_model
        from nnunet_pelvic.inference.readiness import ready_for_use
        from nnunet_pelvic.model.trained import Model

        self.device = config.device
        shared = Options(
            device=config.device,
            orientation=config.orientation and config.orientation.upper(),
            keyholes=config.holes == "keyholes",
            xor=config.holes == "xor",
        )
        self._models: dict[ModelKey, Model] = {}
        self._options = {}
        for setup in config.setups:
            options = replace(shared, template=setup.template).checked()
            for key in _keys(setup):
                if key not in self._models:
                    self._models[key] = ready_for_use(load_model(key[0], template=key[1]), [], options)
                    log.info("%s: %s", key[0], self._models[key].identity_on(config.device))
            models = load_models([self._models[key] for key in _keys(setup)], options)
            if options.template:  # `contour` would first see whether a strange name is one of the patient's ROIs
                require_known_sources(load_template(options.template), [model.protocol for model in models])
            self._options[setup] = options

    @property
    def identities(self) -> tuple[str, ...]:
        """The name, date, digest and precision of each model."""
        return tuple(str(model.identity_on(self.device)) for model in self._models.values())

    def __call__(self, images: Path, setup: Setup, output: Path) -> list[str]:
        from nnunet_pelvic.inference.contour import contour, find_scans
        from nnunet_pelvic.inference.readiness import needs_compiling, ready_for_use

        options = self._options[setup]
        for key in _keys(setup):
            if needs_compiling(self._models[key], 1, options):  # its dataset is not here, so its first series serves
                scans = [scan.ct for scan in find_scans(images, options)]
                self._models[key] = ready_for_use(self._models[key], scans, options)
        results = contour(images, [self._models[key] for key in _keys(setup)], output, options)
        return [flag for result in results if result.quality for flag in result.quality.messages]


def _keys(setup: Setup) -> list[ModelKey]:
    """A model is loaded once, except that TotalSegmentator draws other classes for each template."""
    from nnunet_pelvic.model.totalsegmentator import variant_named

    return [(path, setup.template if variant_named(path) else None) for path in setup.models]


def model_contourer(config: NodeConfig) -> Contourer:
    """Contour with the trained models."""
    return LoadedModels(config)


def drawn_by(result: Path) -> list[Identity]:
    """The models that the ``quality.json`` in a result's folder names."""
    file = result / "quality.json"
    return [Identity(**model) for model in json.loads(file.read_bytes()).get("models", ())] if file.exists() else []
