"""Compiles every kernel for a GPU that isn't here: `python -m tests.kernels.compile_for CAPABILITY`."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from archspan.kernels.dispatch import twin
from tests.kernels.cases import calls, hopper_calls


def compile_instead_of_running(capability):
    """Returns the list to which each launch adds its compiled kernel."""
    target, compiled = GPUTarget("cuda", capability, 32), []
    absent = SimpleNamespace(get_current_target=lambda: target, get_current_device=int, get_current_stream=int)
    triton.runtime.driver.set_active(absent)
    triton.JITFunction.__getitem__ = lambda function, grid: (
        lambda *args, **options: compiled.append(function.run(*args, grid=grid, warmup=True, **options))
    )
    return compiled


if __name__ == "__main__":
    capability = int(sys.argv[1])
    compiled = compile_instead_of_running(capability)
    chosen = hopper_calls("cpu") if capability == 90 else calls(torch.bfloat16, capability >= 89, "cpu")
    for name, kernel, arguments in chosen:
        if not name.endswith(("5000", "False", "rope 4", "back 4")):
            twin(kernel.__wrapped__)(*arguments)
    print(*sorted({kernel.name for kernel in compiled if kernel.asm["cubin"]}))
