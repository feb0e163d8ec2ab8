"""Chooses between a kernel's definition and its twin for GPUs. Triton is imported only when a twin runs."""

import functools
import importlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def kernel(definition: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs the twin in `name_triton.py` when the first argument is on a GPU."""
    return _dispatching(definition, "triton", lambda x: x.is_cuda)


def hopper_kernel(definition: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs the twin in `name_hopper.py` when the first argument is on an H100 or H200, and the definition elsewhere."""
    return _dispatching(definition, "hopper", lambda x: is_hopper(x.device))


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Gluon is still changing, so its kernels are used only with the Tritons that the supported PyTorches bring."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        return False
    return importlib.import_module("triton").__version__.startswith(("3.6.", "3.7."))


@functools.cache
def twin(definition: Any) -> Any:
    return getattr(importlib.import_module(f"{definition.__module__}_{definition.dialect}"), definition.__name__)


def _dispatching(
    definition: Callable[Arguments, Result], dialect: str, applies: Callable[[Tensor], bool]
) -> Callable[Arguments, Result]:
    definition.dialect = dialect  # type: ignore[attr-defined]

    @functools.wraps(definition)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        chosen = twin(definition) if applies(cast(Tensor, args[0])) else definition
        return chosen(*args, **kwargs)

    return run
