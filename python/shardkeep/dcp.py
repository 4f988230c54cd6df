"""Stands in for torch.distributed.checkpoint: `import shardkeep.dcp as dcp`.

The saves and loads run on shardkeep's engine. Every other name, submodules included, is stock
DCP's own. To move a framework over, whose imports are not yours to change, call
`shardkeep.install()`.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch.distributed.checkpoint as _stock

from shardkeep._dcp.api import async_save, load, load_state_dict, save, save_state_dict
from shardkeep._dcp.errors import CheckpointError

_OURS = {f.__name__: f for f in (async_save, load, load_state_dict, save, save_state_dict)}

__all__ = ["CheckpointError", "async_save", "load", "load_state_dict", "save", "save_state_dict"]
__all__ += [name for name in vars(_stock) if not name.startswith("_") and name not in _OURS]
__path__: list[str] = []  # makes it a package, whose submodules _Submodules finds


def __getattr__(name: str) -> Any:
    """Any other name is stock's."""
    if name.startswith("__"):
        raise AttributeError(name)
    found = getattr(_stock, name)
    return importlib.import_module(f"{__name__}.{name}") if isinstance(found, ModuleType) else found


def __dir__() -> list[str]:
    return __all__


class _Submodules:
    """The import hook for submodules. Each has the names of stock's, but shardkeep's functions."""

    @classmethod
    def find_spec(cls, name: str, *_: Any) -> ModuleSpec | None:
        package, _dot, last = name.rpartition(".")
        if package != __name__ or not importlib.util.find_spec(f"{_stock.__name__}.{last}"):
            return None
        return ModuleSpec(name, cls)  # type: ignore[arg-type]

    @staticmethod
    def create_module(_spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        original = importlib.import_module(module.__name__.replace(__name__, _stock.__name__))
        for name, value in vars(original).items():
            if not name.startswith("__") or name in ("__all__", "__doc__"):
                setattr(module, name, _OURS.get(name, value))


sys.meta_path.append(_Submodules)
