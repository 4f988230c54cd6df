"""Pickles values and keys.

A value is stored as an item: the zip that torch.save would write, so that stock DCP can read it.
"""

import io
import pickle
import sys
import types
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from shardkeep import _core
from shardkeep._errors import UnsupportedError, explain
from shardkeep._tree import allow_list

_PROTOCOL = 2  # torch's own
_WITHOUT_CLASSES = (type(None), bool, int, float, str)
_GLOBAL_TYPES = (type, types.FunctionType, types.BuiltinFunctionType)


class Encoded(bytes):
    """The item of a value that somebody else has pickled."""


class _HoldsTensorError(Exception):
    """A value has a torch tensor in it, which only torch.save can write."""


class _SortedSet:
    """Pickles as the set, but alike in every process, so that ranks can compare it."""

    def __init__(self, members: set[Any] | frozenset[Any]) -> None:
        self.recipe = (type(members), (sorted(members, key=repr),))

    def __reduce__(self) -> Any:
        return self.recipe


class _Pickler(pickle.Pickler):
    """Lists in `refused` what a load refuses by default, and gives up at a `stop_at` object."""

    refused: list[str]
    stop_at: type | tuple[()] = ()

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, self.stop_at):
            raise _HoldsTensorError
        if isinstance(thing, _GLOBAL_TYPES) and thing.__module__ is not None:
            name = allow_list.name_of(thing)
            # A pickle reaches a nested class through getattr, which a load handles by itself.
            if not allow_list.is_listed(name) and thing is not getattr:
                self.refused.append(name)
        return NotImplemented


def _pickle(thing: Any, refused: list[str], *, share_references: bool = True) -> bytes:
    """A bare pickle, without the zip. Adds to `refused`, and raises _HoldsTensorError."""
    if type(thing) in _WITHOUT_CLASSES:
        return pickle.dumps(thing, _PROTOCOL)
    out = io.BytesIO()
    pickler = _Pickler(out, _PROTOCOL)
    pickler.refused = refused
    pickler.stop_at = getattr(sys.modules.get("torch"), "Tensor", ())
    pickler.fast = not share_references
    pickler.dump(_SortedSet(thing) if type(thing) in (set, frozenset) else thing)
    _core.check_pickle(out.getvalue())  # what a load would refuse must not be saved
    return out.getvalue()


def encode(value: Any) -> tuple[bytes, list[str]]:
    """The item to store, and the classes in it that a load refuses by default.

    Raises UnsupportedError for a value that cannot be pickled.
    """
    refused: list[str] = []
    if isinstance(value, Encoded):
        return value, refused
    try:
        try:
            return _core.frame_value(_pickle(value, refused)), refused
        except _HoldsTensorError:
            return _save_with_torch(value, refused), refused
    except Exception as error:
        raise UnsupportedError(
            f"a {type(value).__name__} cannot be saved ({explain(error)}); leave it out, or give "
            "it state_dict and load_state_dict methods"
        ) from error


def _save_with_torch(value: Any, refused: list[str]) -> bytes:
    """The item for a value that holds torch tensors. Adds to `refused`."""
    from shardkeep._tree.devices import without_device_numbers

    # torch.save makes the pickler itself, so the list has to come with the class.
    pickler_type = type("Pickler", (_Pickler,), {"refused": refused})
    module = types.SimpleNamespace(__name__="pickle", Pickler=pickler_type)
    out = io.BytesIO()
    with without_device_numbers():
        sys.modules["torch"].save(value, out, pickle_module=module, pickle_protocol=_PROTOCOL)
    _core.check_pickle(_core.open_value(out.getvalue())[0])
    return out.getvalue()


def encode_key(key: Any) -> tuple[bytes, list[str]]:
    """A key's bare pickle, and the classes in it that a load refuses by default.

    The pickle is the same for equal keys, whatever objects they share.
    """
    refused: list[str] = []
    try:
        return _pickle(key, refused, share_references=False), refused
    except _HoldsTensorError:
        raise UnsupportedError("a tensor cannot be a key; use its name or its index") from None


class _ClassFinder(pickle.Pickler):
    """Walks all that a pickle of a value would hold, and keeps nothing but the classes."""

    def __init__(self) -> None:
        super().__init__(types.SimpleNamespace(write=len), _PROTOCOL)
        self.classes: set[type] = set()
        self._tensor_type = getattr(sys.modules.get("torch"), "Tensor", ())

    def reducer_override(self, thing: Any) -> Any:
        self.classes.add(type(thing))
        if callable(thing) and str(getattr(thing, "__module__", "")).startswith("numpy.random"):
            self.classes.add(thing)  # its generators are rebuilt by functions
        return (tuple, ()) if isinstance(thing, self._tensor_type) else NotImplemented


def classes_in(things: Iterable[Any]) -> set[type]:
    """The classes of the objects in these values, at any depth."""
    finder = _ClassFinder()
    for thing in things:
        with suppress(Exception):  # what cannot be pickled cannot have been saved
            finder.dump(thing)
    return finder.classes
