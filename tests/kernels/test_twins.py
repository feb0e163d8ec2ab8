"""Each Triton kernel against its definition: on a GPU if there is one, and else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from archspan.kernels.dispatch import is_hopper, twin
from archspan.kernels.fp8 import Fp8
from archspan.kernels.matmul import outer_matmul
from tests.kernels.cases import calls, hopper_calls
from tests.small import GPU, distance

pytest.importorskip("triton")

# A few values round the other way on a GPU. The interpreter truncates to bf16, and has its own cast to FP8.
TOLERANCES = {8: 1e-6, 4: 1e-5, 2: 1e-3 if GPU else 8e-3, 1: 1e-2 if GPU else 0.15}
FAST_SUM = 4e-3  # FP8 tensor cores keep about 14 bits of a sum, and the definition rounds twice in bf16
ATTENTION = 6e-3  # the softmax and its gradient are rounded to bf16 for their products
MODES = {"fp32": (torch.float32, False), "bf16": (torch.bfloat16, False), "fp8": (torch.bfloat16, True)}


def outcome(function, arguments):
    """What it returns, and what it left in the arguments that an optimizer's kernel changes."""
    arguments = tree_map_only(torch.Tensor, lambda x: x if isinstance(x, Fp8) else x.clone(), arguments)
    result = function(*arguments)
    changed = arguments[:5] if result is None or "muon" in function.__name__ else ()
    returned = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
    return returned + [x for x in changed if isinstance(x, torch.Tensor) and x.ndim]


def check(name, kernel, arguments):
    definition = kernel.__wrapped__
    for actual, expected in zip(outcome(twin(definition), arguments), outcome(definition, arguments), strict=True):
        assert (type(actual), actual.dtype) == (type(expected), expected.dtype), name
        size = expected.element_size()
        if isinstance(expected, Fp8):
            assert actual.scale.equal(expected.scale), name
            actual, expected, size = actual.bits, expected.bits, 1
        tolerance = max(TOLERANCES[size], FAST_SUM if name.startswith("fast sum") else 0)
        if name.startswith("attention") and size == 2:
            tolerance = ATTENTION
        elif name.startswith("attention"):  # the normalizers of the padding mean nothing
            actual, expected = (x[:, : len(arguments[0])] for x in (actual, expected))
        assert distance(actual.float(), expected.float()) <= tolerance, name
        if kernel is outer_matmul:  # a sink's own row or column hides the rest
            assert distance(actual[1:, 1:].float(), expected[1:, 1:].float()) <= tolerance, name


def compiled_for(capability):
    command = [sys.executable, "-m", "tests.kernels.compile_for", str(capability)]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(result.stdout.split())


@pytest.mark.parametrize("mode", MODES)
def test_twins_agree_with_their_definitions(mode):
    for call in calls(*MODES[mode], "cuda" if GPU else "cpu"):
        check(*call)


@pytest.mark.skipif(not (GPU and is_hopper(torch.device("cuda"))), reason="needs an H100 or H200")
@pytest.mark.parametrize("kind", ["attention", "fast sum"])
def test_twins_for_hopper_agree_with_their_definitions(kind):
    for call in hopper_calls("cuda"):
        if call[0].startswith(kind):
            check(*call)


def test_kernels_for_hopper_compile():
    assert {"_attention_forward", "_attention_backward", "_fp8_matmul", "_outer_matmul"} <= compiled_for(90)


@pytest.mark.parametrize("capability", [80, 100, 103], ids=["A100", "B200", "B300"])
def test_kernels_compile_for_other_gpus(capability):
    names = compiled_for(capability)
    assert {"_norm_backward", "_rope_backward", "_activation_backward", "_adamw", "_logit_gradient"} <= names
    assert ("_transpose_pair" in names) == (capability > 80)
