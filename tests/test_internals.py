"""The private interfaces of dependencies still exist, still do what they did, and are used in one place."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest

from nnunet_pelvic import internals

REPOSITORY = Path(__file__).parents[1]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/cpuinfo")
def test_bfloat16_is_what_the_processor_says():
    assert internals.processor_has_bfloat16() == ("avx512_bf16" in Path("/proc/cpuinfo").read_text())


def test_foreground_locations_lie_in_their_region():
    labels = np.zeros((1, 4, 5, 6), np.int8)
    labels[0, 1, 2, 3] = 2
    (locations,) = internals.sample_foreground_locations(labels, [(1, 2)]).values()
    assert locations[:, -3:].tolist() == [[1, 2, 3]]


def test_no_other_module_imports_a_private_name_of_torch_or_nnunet():
    imported = []
    for package in ("nnunet_pelvic", "trainers", "plans", "dataset_conversion"):
        for file in (REPOSITORY / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.ImportFrom) and (node.module or "").startswith(("torch", "nnunetv2")):
                    imported += [f"{node.module}.{alias.name}" for alias in node.names]
    assert imported
    assert [name for name in imported if "._" in name] == []
