"""The names that ``__init__.py`` imports on first use."""

from nnunet_pelvic.cluster import Slurm
from nnunet_pelvic.cohort.find import find_cases
from nnunet_pelvic.cohort.masks import export_masks as masks
from nnunet_pelvic.dataset_conversion.convert import convert
from nnunet_pelvic.dataset_conversion.derive import derive
from nnunet_pelvic.dataset_conversion.inspect import inspect
from nnunet_pelvic.dataset_conversion.to_rtstruct import to_rtstruct as rtstruct
from nnunet_pelvic.errors import InputError
from nnunet_pelvic.evaluation.dvh_table import dvh_table as dvh
from nnunet_pelvic.evaluation.evaluate import evaluate
from nnunet_pelvic.evaluation.review import review
from nnunet_pelvic.inference.contour import Options, contour
from nnunet_pelvic.inference.loading import load_model
from nnunet_pelvic.inference.package import package
from nnunet_pelvic.service.config import NodeConfig, load_config
from nnunet_pelvic.service.health import health
from nnunet_pelvic.service.monitor import monitor
from nnunet_pelvic.service.node import serve
from nnunet_pelvic.service.pull import PullConfig, pull
from nnunet_pelvic.service.status import status
from nnunet_pelvic.structures.loading import built_in_protocols as protocols
from nnunet_pelvic.structures.loading import built_in_templates as templates
from nnunet_pelvic.structures.loading import load_protocol, load_template
from nnunet_pelvic.trainers.demo import demo
from nnunet_pelvic.trainers.distill import distill
from nnunet_pelvic.trainers.doctor import check_installation as doctor
from nnunet_pelvic.trainers.train import train

__version__: str
__all__ = [
    "InputError",
    "NodeConfig",
    "Options",
    "PullConfig",
    "Slurm",
    "contour",
    "convert",
    "demo",
    "derive",
    "distill",
    "doctor",
    "dvh",
    "evaluate",
    "find_cases",
    "health",
    "inspect",
    "load_config",
    "load_model",
    "load_protocol",
    "load_template",
    "masks",
    "monitor",
    "package",
    "protocols",
    "pull",
    "review",
    "rtstruct",
    "serve",
    "status",
    "templates",
    "train",
]
