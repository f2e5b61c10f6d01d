"""Checks the installation."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.metadata import distributions, version
from typing import Any

from nnunet_pelvic import paths
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.model.compiled import quietly
from nnunet_pelvic.model.recipe import Size, resolve
from nnunet_pelvic.networks.architecture import describe
from nnunet_pelvic.plugin.hook import LOOKUP_MODULE, PROVIDED
from nnunet_pelvic.structures.loading import built_in_protocols, load_protocol
from nnunet_pelvic.work import cores

FULL_BATCH = (2, 1, 80, 160, 160)
SMALL_BATCH = (2, 1, 16, 32, 32)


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
    """One step of the default recipe on the protocol ``pelvis``. A CPU would need minutes, so it takes a small one."""
    import torch

    from nnunet_pelvic.model.torch_backend import choose_device, has_gpu

    device = choose_device("cuda" if has_gpu() else None)
    if device.type != "cuda":
        step = _step("small", SMALL_BATCH, device)
        return f"torch {torch.__version__} trains on {cores()} CPU cores (there is no GPU): {step}"
    step = _step("full", FULL_BATCH, device)
    card = torch.cuda.get_device_properties(device)
    memory = f"{torch.cuda.max_memory_allocated() / 2**30:.1f} of {card.total_memory / 2**30:.0f} GiB"
    return f"torch {torch.__version__} trains on {card.name}: {step}, took {memory}"


def _step(size: Size, shape: tuple[int, ...], device: Any) -> str:
    import torch

    from nnunet_pelvic.networks.pelvic_unet import KERNEL_SIZES, STRIDES, PelvicUNet
    from nnunet_pelvic.trainers.data.patches import Batch
    from nnunet_pelvic.trainers.learner import Learner, training_precision

    protocol = load_protocol("pelvis")
    recipe = resolve(protocol.recipe, size)
    arguments = describe(recipe, recipe.features, KERNEL_SIZES, STRIDES)["arch_kwargs"]
    network = PelvicUNet(1, len(protocol.names), **arguments, deep_supervision=recipe.deep_supervision)
    precision = training_precision(device, shape[2:], arguments["strides"])
    data = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last_3d)
    target = (data > 1).repeat(1, len(protocol.names), 1, 1, 1)
    batch = Batch(data=data, target=target, mask=torch.ones_like(target))
    if not Learner(network, recipe, device, precision).step(batch, recipe.learning_rate).isfinite():
        raise InputError(f"A training step on {device} gives no finite loss. Install another build of torch.")
    return f"a step at the size {size}, in {str(precision).removeprefix('torch.')}"


def _compiler() -> str:
    import torch

    if not torch.cuda.is_available():
        return "not used on a CPU"
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device="cuda"))
    except Exception as error:  # torch.compile has no public exception of its own
        cause = str(error).partition("\n")[0]
        raise InputError(f"Training runs without it, more slowly ({cause}). It needs a C compiler.") from error
    return "works"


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
        "torch.compile": _compiler,
        "--verify": lambda: f"{import_module('rt_utils').__name__} {version('rt-utils')}",
    }
    if any(distributions(name="nnunet-pelvic-server")):
        del checks["plugin"], checks["network"]
        checks["compiled packages"] = optional["compiled packages"]
        optional = {}
    for name, check in (checks | optional).items():
        try:
            yield Check(name, True, check())
        except (InputError, ImportError, OSError, RuntimeError) as error:
            yield Check(name, False, str(error), name in checks)
