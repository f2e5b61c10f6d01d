"""Checks the installation."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import version

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.compiled import quietly
from nnunet_pelvic.plugin.hook import LOOKUP_MODULE, PROVIDED
from nnunet_pelvic.structures.loading import built_in_protocols, load_protocol
from nnunet_pelvic.work import cores


@dataclass(frozen=True)
class Check:
    """A check that is not `needed` concerns one option only."""

    name: str
    passed: bool
    detail: str
    needed: bool = True


def _hook() -> str:
    """In a new process, as nnU-Net's own commands and workers start."""
    code = f"from {LOOKUP_MODULE} import recursive_find_python_class as find\n"
    code += f"for name in {list(PROVIDED)}: assert find('none', name, None), name"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=sys.prefix, check=False)
    if done.returncode:
        cause = (done.stderr.strip().splitlines() or ["no message"])[-1]
        raise InputError(f"nnU-Net does not find our classes ({cause}). Install again with pip, not with --target.")
    return f"nnU-Net {version('nnunetv2')} finds {', '.join(PROVIDED)}"


def _network() -> str:
    import torch

    from nnunet_pelvic.model.torch_backend import choose_device
    from nnunet_pelvic.networks.pelvic_unet import PelvicUNet

    device = choose_device()
    PelvicUNet().to(device)(torch.zeros(2, 1, 16, 32, 32, device=device)).sum().backward()
    where = torch.cuda.get_device_name() if device.type == "cuda" else f"{cores()} CPU cores (no GPU was found)"
    return f"torch {torch.__version__} trains on {where}"


def _folder(name: paths.Root) -> str:
    folder = paths.root(name)
    existing = next(parent for parent in (folder, *folder.parents) if parent.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"{existing} is not a folder that you can write to. Set {name} to one.")
    return f"{folder}" if os.environ.get(name) else f"{folder} (set {name} to this for nnU-Net's own commands)"


def check_installation() -> Iterator[Check]:
    """Each check's outcome, as it is known."""
    checks: dict[str, Callable[[], str]] = {
        "plugin": _hook,
        "network": _network,
        "protocols": lambda: ", ".join(load_protocol(name).name for name in built_in_protocols()),
        **{name: partial(_folder, name) for name in paths.ROOTS},
    }
    optional: dict[str, Callable[[], str]] = {
        "compiled packages": lambda: f"OpenVINO {quietly('openvino').__version__}, with telemetry off",
        "--verify": lambda: f"{import_module('rt_utils').__name__} {version('rt-utils')}",
    }
    for name, check in (checks | optional).items():
        try:
            yield Check(name, True, check())
        except (InputError, ImportError, OSError, RuntimeError) as error:
            yield Check(name, False, str(error), name in checks)
