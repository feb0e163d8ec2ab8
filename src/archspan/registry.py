"""Named parts that settings choose between. Ours and a plugin's are registered in the same way."""

import importlib
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from archspan.errors import InputError

Part = TypeVar("Part")


class Registry(Generic[Part]):
    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.parts: dict[str, Part] = {}

    def register(self, name: str) -> Callable[[Part], Part]:
        """A decorator that makes a part available under `name`."""

        def add(part: Part) -> Part:
            if name in self.parts:
                raise InputError(f"plugins: the {self.kind} {name!r} is registered twice. Give yours another name.")
            self.parts[name] = part
            return part

        return add

    def find(self, name: str, key: str) -> Part:
        """The part that the setting `key` names."""
        if name not in self.parts:
            known = ", ".join(sorted(self.parts))
            raise InputError(f"{key}: there is no {self.kind} {name!r}. Choose from {known}, or add it with `plugins`.")
        return self.parts[name]


def load_plugins(modules: Iterable[str]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise InputError(f"plugins: cannot import {module!r} ({error}). Install it, or set PYTHONPATH.") from None
