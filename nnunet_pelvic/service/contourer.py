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

Contourer = Callable[[Path, Setup, Path], Sequence[str] | None]
"""Takes a series' folder, a setup and an output folder; writes ``<output>/<case>/rtstruct.dcm``; returns flags."""


class LoadedModels:
    """Everything is loaded and checked at once, so that a bad model, template or device stops the start.

    Attributes:
        identities: The name, date, digest and precision of each model.
    """

    def __init__(self, config: NodeConfig) -> None:
        from nnunet_pelvic.inference.contour import Options, load_models
        from nnunet_pelvic.inference.loading import load_model

        paths = dict.fromkeys(path for setup in config.setups for path in setup.models)
        loaded = {path: load_model(path) for path in paths}
        self.identities = tuple(str(model.identity_on(config.device)) for model in loaded.values())
        for path, identity in zip(loaded, self.identities, strict=True):
            log.info("%s: %s", path, identity)
        shared = Options(device=config.device, keyholes=config.holes == "keyholes", xor=config.holes == "xor")
        self._ready = {}
        for setup in config.setups:
            options = replace(shared, template=setup.template).checked()
            models = load_models([loaded[path] for path in setup.models], options)
            if options.template:  # `contour` would first see whether a strange name is one of the patient's ROIs
                require_known_sources(load_template(options.template), [model.protocol for model in models])
            self._ready[setup] = models, options

    def __call__(self, images: Path, setup: Setup, output: Path) -> list[str]:
        from nnunet_pelvic.inference.contour import contour

        models, options = self._ready[setup]
        results = contour(images, models, output, options)
        return [flag for result in results if result.quality for flag in result.quality.messages]


def model_contourer(config: NodeConfig) -> Contourer:
    """Contour with the trained models."""
    return LoadedModels(config)


def drawn_by(result: Path) -> list[Identity]:
    """The models that the ``quality.json`` in a result's folder names."""
    file = result / "quality.json"
    return [Identity(**model) for model in json.loads(file.read_bytes()).get("models", ())] if file.exists() else []
