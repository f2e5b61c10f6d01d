"""Radiotherapy auto-contouring on stock nnU-Net v2. Each command is a function here, under the command's name.

Python imports this package at start-up to install the nnU-Net hook, so a name is imported only when it is first used.
``__init__.pyi`` lists the same names for type checkers and editors.
"""

__version__ = "0.3.1"

_HOMES = {
    "InputError": "errors.InputError",
    "NodeConfig": "service.config.NodeConfig",
    "Options": "inference.contour.Options",
    "PullConfig": "service.pull.PullConfig",
    "Slurm": "cluster.Slurm",
    "contour": "inference.contour.contour",
    "convert": "dataset_conversion.convert.convert",
    "demo": "trainers.demo.demo",
    "derive": "dataset_conversion.derive.derive",
    "distill": "trainers.distill.distill",
    "doctor": "trainers.doctor.check_installation",
    "dvh": "evaluation.dvh_table.dvh_table",
    "evaluate": "evaluation.evaluate.evaluate",
    "find_cases": "cohort.find.find_cases",
    "health": "service.health.health",
    "inspect": "dataset_conversion.inspect.inspect",
    "load_config": "service.config.load_config",
    "load_model": "inference.loading.load_model",
    "load_protocol": "structures.loading.load_protocol",
    "load_template": "structures.loading.load_template",
    "masks": "cohort.masks.export_masks",
    "monitor": "service.monitor.monitor",
    "package": "inference.package.package",
    "protocols": "structures.loading.built_in_protocols",
    "pull": "service.pull.pull",
    "review": "evaluation.review.review",
    "rtstruct": "dataset_conversion.to_rtstruct.to_rtstruct",
    "serve": "service.node.serve",
    "status": "service.status.status",
    "templates": "structures.loading.built_in_templates",
    "train": "trainers.train.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    module, _, attribute = _HOMES[name].rpartition(".")
    return getattr(import_module(f"{__name__}.{module}"), attribute)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
