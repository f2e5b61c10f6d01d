"""Lets stock nnU-Net find our classes by name.

nnU-Net has no entry points: it scans its own folders through one function. ``nnunet_pelvic.pth`` calls `install` at
every Python start, and that function is wrapped if, and when, nnU-Net imports it. Keep this module free of imports.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

LOOKUP_MODULE = "nnunetv2.utilities.find_class_by_name"
PROVIDED = {
    "PelvicSATrainer": "nnunet_pelvic.trainers.pelvic",
    "ResUNet3DTrainer": "nnunet_pelvic.trainers.resunet",
    "MaskedPlainTrainer": "nnunet_pelvic.trainers.stock_unet",
    "MaskedResidualTrainer": "nnunet_pelvic.trainers.stock_unet",
    "PelvicPlanner": "nnunet_pelvic.plans.planner",
    "PelvicPlannerFull": "nnunet_pelvic.plans.planner",
    "PelvicPlannerSmall": "nnunet_pelvic.plans.planner",
    "PelvicFingerprint": "nnunet_pelvic.plans.fingerprint",
    "PelvicPreprocessor": "nnunet_pelvic.plugin.preprocessor",
    "PelvicIO": "nnunet_pelvic.plugin.reader",
    "OverlapLabelManager": "nnunet_pelvic.plugin.labels",
    "resample_separably": "nnunet_pelvic.plugin.preprocessor",
}


def _wrap(module: "ModuleType") -> None:
    from importlib import import_module

    stock = module.recursive_find_python_class

    def recursive_find_python_class(folder: str, class_name: str, *args: object, **kwargs: object) -> object:
        if class_name in PROVIDED:
            return getattr(import_module(PROVIDED[class_name]), class_name)
        return stock(folder, class_name, *args, **kwargs)

    vars(module)["recursive_find_python_class"] = recursive_find_python_class


class _Finder:
    """Stays out of every import but one."""

    def find_spec(self, name: str, path: "Sequence[str] | None", target: object = None) -> "ModuleSpec | None":
        if name != LOOKUP_MODULE:
            return None
        from importlib.machinery import PathFinder

        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_wrap(module: "ModuleType") -> None:
                execute(module)
                _wrap(module)

            vars(spec.loader)["exec_module"] = execute_and_wrap
        return spec


def install() -> None:
    """Arrange for nnU-Net's class lookup to try `PROVIDED` first."""
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
