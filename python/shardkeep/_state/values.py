"""Values other than tensors: pickled as torch.load expects, and read back with an allow-list."""

import io
import pickle
import sys
import types
from collections.abc import Iterable
from typing import Any, Literal, TypeAlias

from shardkeep import _core
from shardkeep._errors import CheckpointError, explain
from shardkeep._state import allow_list

Allow: TypeAlias = Iterable[Any] | Literal["all"]

_PROTOCOL = 2  # torch's own
_WITHOUT_CLASSES = (type(None), bool, int, float, str)
_GLOBAL_TYPES = (type, types.FunctionType, types.BuiltinFunctionType)


class _HoldsTensorError(Exception):
    pass


class _SortedSet:
    """Pickles as the set, but alike in every process, so that ranks can compare it."""

    def __init__(self, members: set[Any] | frozenset[Any]) -> None:
        self.recipe = (type(members), (sorted(members, key=repr),))

    def __reduce__(self) -> Any:
        return self.recipe


def _pickler_type(refused: list[str], stop_at: type | tuple[()] = ()) -> type[pickle.Pickler]:
    class Pickler(pickle.Pickler):
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, stop_at):
                raise _HoldsTensorError
            if isinstance(thing, _GLOBAL_TYPES) and thing.__module__ is not None:
                name = allow_list.canonical_name(thing.__module__, thing.__qualname__)
                if not allow_list.is_listed(name):
                    refused.append(name)
            return NotImplemented

    return Pickler


def _pickle(thing: Any, refused: list[str], *, share_references: bool = True) -> bytes:
    if type(thing) in _WITHOUT_CLASSES:
        return pickle.dumps(thing, _PROTOCOL)
    out = io.BytesIO()
    pickler = _pickler_type(refused, getattr(sys.modules.get("torch"), "Tensor", ()))(
        out, _PROTOCOL
    )
    pickler.fast = not share_references
    pickler.dump(_SortedSet(thing) if type(thing) in (set, frozenset) else thing)
    return out.getvalue()


def encode(value: Any) -> tuple[bytes, list[str]]:
    """The item to store, and the classes in it that a load refuses by default."""
    refused: list[str] = []
    try:
        try:
            return _core.frame_value(_pickle(value, refused)), refused
        except _HoldsTensorError:
            out = io.BytesIO()
            module = _pickle_module(Pickler=_pickler_type(refused))
            sys.modules["torch"].save(value, out, pickle_module=module, pickle_protocol=_PROTOCOL)
            return out.getvalue(), refused
    except Exception as error:
        raise CheckpointError(
            f"a {type(value).__name__} cannot be saved ({explain(error)}); leave it out, or give "
            "it state_dict and load_state_dict methods"
        ) from error


def encode_if_possible(value: Any) -> bytes | None:
    try:
        return encode(value)[0]
    except CheckpointError:
        return None


def encode_key(key: Any) -> tuple[bytes, list[str]]:
    """A bare pickle, which is the same for equal keys whatever objects they share."""
    refused: list[str] = []
    try:
        return _pickle(key, refused, share_references=False), refused
    except _HoldsTensorError:
        raise CheckpointError("a tensor cannot be a key; use its name or its index") from None


class Decoder:
    def __init__(self, allow: Allow) -> None:
        self._allows_all = isinstance(allow, str) and allow == "all"
        self.allowed: dict[str, Any] = {}
        self._allowed_names: set[str] = set()
        # What allow="all" has let through beyond the list.
        self.trusted: dict[str, None] = {}
        for item in [allow] if isinstance(allow, (str, *_GLOBAL_TYPES)) else allow:
            if isinstance(item, str):
                self._allowed_names.add(item)
            else:
                self.allowed[allow_list.canonical_name(item.__module__, item.__qualname__)] = item
        self._unpickler_type = _unpickler_type(self)

    def decode(self, item: bytearray) -> Any:
        if (bare := _core.unframe_value(item)) is not None:
            return self.unpickle(bare)
        try:
            import torch
        except ModuleNotFoundError:
            raise CheckpointError("this value has torch tensors inside; install torch") from None
        # The unpickler that is passed here does the restricting.
        module = _pickle_module(Unpickler=self._unpickler_type)
        return torch.load(io.BytesIO(item), "cpu", pickle_module=module, weights_only=False)

    def unpickle(self, data: bytes) -> Any:
        return self._unpickler_type(io.BytesIO(data)).load()

    def find_class(self, module: str, name: str) -> Any:
        qualified = allow_list.canonical_name(module, name)
        if qualified in self.allowed:
            return self.allowed[qualified]
        # A user's class may need the real thing behind one of the list's stand-ins.
        is_vouched_for = self._allows_all or qualified in self._allowed_names
        if allow_list.is_listed(qualified) and not (is_vouched_for and module.startswith("numpy")):
            return allow_list.resolve(qualified)
        if not is_vouched_for:
            raise CheckpointError(
                f"it uses {qualified}, and loading that could run code; if you trust the "
                f"checkpoint, pass allow=[{qualified!r}]"
            )
        if not allow_list.is_listed(qualified):
            self.trusted[qualified] = None
        return pickle.loads(f"c{module}\n{name}\n.".encode())  # knows protocol 2's old names


def _unpickler_type(decoder: Decoder) -> type[pickle.Unpickler]:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return decoder.find_class(module, name)

    return Unpickler


def _pickle_module(**members: Any) -> Any:
    return types.SimpleNamespace(__name__="pickle", **members)
