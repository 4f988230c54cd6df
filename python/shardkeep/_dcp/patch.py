"""Monkey-patches stock DCP's functions with the stand-ins, and undoes that."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from torch.distributed.checkpoint import FileSystemReader, state_dict_loader, state_dict_saver

from shardkeep._dcp import api, driven_writers, megatron, routing, settings
from shardkeep._dcp.import_hook import ImportHook
from shardkeep._dcp.unpickling import check_indexes


def _stand_in(original: Any, ours: Callable[..., Any]) -> tuple[Any, Any]:
    """Stock's function, and the one to put in its place."""

    @functools.wraps(original)
    def stand_in(*arguments: Any, **options: Any) -> Any:
        # A reference in a closure or an object outlasts uninstall(), and must then lead to stock.
        return (ours if settings.current.is_installed else original)(*arguments, **options)

    return original, stand_in


# Every other way into stock DCP leads through one of the last two, wherever it is referred to.
_PAIRS = [
    _stand_in(state_dict_saver.save, api.save),
    _stand_in(state_dict_loader.load, api.load),
    _stand_in(routing.STOCK_ASYNC_SAVE, api.async_save),
    _stand_in(routing.STOCK_SAVE, api.save_state_dict),
    _stand_in(routing.STOCK_LOAD, api.load_state_dict),
]

_STOCK_READ_METADATA = FileSystemReader.read_metadata


@functools.wraps(_STOCK_READ_METADATA)
def _read_checked_metadata(reader: Any, *arguments: Any, **options: Any) -> Any:
    """Takes the place of stock's method, which frameworks also call by themselves."""
    check_indexes(reader, settings.current.decoder())
    return _STOCK_READ_METADATA(reader, *arguments, **options)


# The same for Megatron's functions. It is empty unless they are replaced at present.
_megatron_pairs: list[tuple[Any, Any]] = []


def _patch_megatron() -> None:
    """Does nothing unless Megatron has been imported and is not patched yet."""
    if not _megatron_pairs:
        _megatron_pairs.extend(_stand_in(*pair) for pair in megatron.replacements())
        if _megatron_pairs:
            _replace({id(original): ours for original, ours in _megatron_pairs})


_MEGATRON_HOOK = ImportHook(megatron.PACKAGE, _patch_megatron)


def install(chosen: settings.Settings) -> None:
    settings.current = chosen
    FileSystemReader.read_metadata = _read_checked_metadata  # type: ignore[method-assign, assignment]
    _replace({id(original): ours for original, ours in _PAIRS})
    driven_writers.watch()
    _patch_megatron()
    _MEGATRON_HOOK.add()


def uninstall() -> None:
    settings.current = settings.Settings()
    FileSystemReader.read_metadata = _STOCK_READ_METADATA  # type: ignore[method-assign]
    _replace({id(ours): original for original, ours in _PAIRS + _megatron_pairs})
    driven_writers.stop_watching()
    _megatron_pairs.clear()
    _MEGATRON_HOOK.remove()


def _replace(by_identity: dict[int, Any]) -> None:
    """Replaces objects, given by their id(), in every module and under whatever name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("shardkeep.") or not issubclass(type(module), types.ModuleType):
            continue
        names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
        names.update(
            {k: by_identity[id(v)] for k, v in list(names.items()) if id(v) in by_identity}
        )
