"""Each Triton kernel against its definition: on a GPU if there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from archspan.kernels.dispatch import twin
from archspan.kernels.fp8 import Fp8
from tests.kernels.cases import calls
from tests.small import GPU, distance

pytest.importorskip("triton")

# A few values round the other way on a GPU. The interpreter truncates to bf16, and has its own cast to FP8.
TOLERANCES = {8: 1e-6, 4: 1e-5, 2: 1e-3 if GPU else 8e-3, 1: 1e-2 if GPU else 0.15}
FAST_SUM = 4e-3  # FP8 tensor cores keep about 14 bits of a sum, and the definition rounds twice in bf16
MODES = {"fp32": (torch.float32, False), "bf16": (torch.bfloat16, False), "fp8": (torch.bfloat16, True)}


def outcome(function, arguments):
    """What it returns, and what it left in the arguments that an optimizer's kernel changes."""
    arguments = tree_map_only(torch.Tensor, lambda x: x if isinstance(x, Fp8) else x.clone(), arguments)
    result = function(*arguments)
    changed = arguments[:5] if result is None or "muon" in function.__name__ else ()
    returned = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
    return returned + [x for x in changed if isinstance(x, torch.Tensor) and x.ndim]


@pytest.mark.parametrize("mode", MODES)
def test_twins_agree_with_their_definitions(mode):
    for name, kernel, arguments in calls(*MODES[mode], "cuda" if GPU else "cpu"):
        definition = kernel.__wrapped__
        for actual, expected in zip(outcome(twin(definition), arguments), outcome(definition, arguments), strict=True):
            assert (type(actual), actual.dtype) == (type(expected), expected.dtype), name
            size = expected.element_size()
            if isinstance(expected, Fp8):
                assert actual.scale.equal(expected.scale), name
                actual, expected, size = actual.bits, expected.bits, 1
            tolerance = max(TOLERANCES[size], FAST_SUM if name.startswith("fast sum") else 0)
            assert distance(actual.float(), expected.float()) <= tolerance, name


@pytest.mark.parametrize("capability", [80, 100, 103], ids=["A100", "B200", "B300"])
def test_kernels_compile_for_other_gpus(capability):
    env = os.environ | {"TRITON_INTERPRET": "0"}
    command = [sys.executable, "-m", "tests.kernels.compile_for", str(capability)]
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert {"_norm_backward", "_rope_backward", "_swiglu_backward", "_adamw", "_logit_gradient"} <= set(
        result.stdout.split()
    )
    assert ("_transpose_pair" in result.stdout) == (capability > 80)
