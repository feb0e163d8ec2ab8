"""Chooses between a kernel's definition and its Triton twin."""

import functools
import importlib
from collections.abc import Callable
from typing import ParamSpec, TypeVar, cast

from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def kernel(definition: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Runs the twin when the first argument is on a GPU. Triton is imported only then."""

    @functools.wraps(definition)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        chosen = twin(definition) if cast(Tensor, args[0]).is_cuda else definition
        return chosen(*args, **kwargs)

    return run


@functools.cache
def twin(definition: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    return getattr(importlib.import_module(f"{definition.__module__}_triton"), definition.__name__)
