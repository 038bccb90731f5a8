"""How ops and their lowerings are found: by importing a package, with no table to edit."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

from mag.errors import MagError
from mag.kernels.ir import ops

Function = TypeVar("Function", bound=Callable[..., Any])
Given = TypeVar("Given", bound=Callable[..., Any])


@cache
def _import_all(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


def op_types() -> list[type[ops.Op]]:
    """Every op that has a file in the package `ops`."""
    _import_all(ops.__name__)
    kinds = ops.Op.__subclasses__()
    for kind in kinds:
        kinds += kind.__subclasses__()
    return [kind for kind in kinds if kind.__module__.startswith(ops.__name__)]


class OpRegistry(Generic[Function]):
    """A backend's function for each type of op. Any module of `package` may register one."""

    def __init__(self, package: str, default: Function | None = None) -> None:
        self._package, self._default = package, default
        self._functions: dict[type[ops.Op], Any] = {}

    def register(self, *kinds: type[ops.Op]) -> Callable[[Given], Given]:
        def decorator(function: Given) -> Given:
            for kind in kinds:
                if self._functions.setdefault(kind, function) is not function:
                    raise TypeError(f"{self._package} registers {kind.__name__} twice")
            return function

        return decorator

    def __getitem__(self, op: ops.Op) -> Function:
        _import_all(self._package)
        function: Function | None = self._functions.get(type(op), self._default)
        if function is None:
            raise MagError(f"{self._package} has no kernel for {type(op).__name__}")
        return function
