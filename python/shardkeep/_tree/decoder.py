"""Reads values back without running any code that the caller has not allowed.

A pickle may use a class or a function on one of three grounds:

- It is *listed*: allow_list.py knows it to hold only data.
- It is *allowed*: the caller has named it in allow=.
- It is *admitted*: the program uses it already, in the state that is being loaded or among
  torch.load's safe globals.

Anything else is refused with an UntrustedError. Decoder decides what a pickle may find, and
_GuardedUnpickler limits what it may then do with that.
"""

import dataclasses
import enum
import functools
import importlib
import importlib.util
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Literal, NoReturn, TypeAlias

import numpy as np

from shardkeep import _core
from shardkeep._errors import UnsupportedError, UntrustedError, UsageError
from shardkeep._tree import allow_list, numpy_tensors

Allow: TypeAlias = Iterable[Any] | Literal["all"]

_OPCODES: dict[int, Any] = pickle._Unpickler.dispatch
# The whole program shares objects of these types, so no pickle may set their state.
_SHARED_TYPES = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
# An object of a class from these modules can call, or fetch, whatever a pickle tells it to.
_CALLING_MODULES = ("_operator", "builtins", "functools", "operator", "types")


class Decoder:
    """Unpickles values with the listed classes and those that the caller allows.

    Args:
        allow: Classes, functions or their dotted names, or "all". Anything else is a UsageError.
        way_out: How to allow a class, for the error that refuses it. The class's name fills it in.
        admits_data_classes: Also admit the data classes and enums that the program has imported.
            A data class gets its fields set, and is never called.
    """

    def __init__(
        self, allow: Allow, way_out: str = "pass allow=[{!r}]", *, admits_data_classes: bool = False
    ) -> None:
        # Whether tensors within values go back to an accelerator, or stay in host memory.
        self.restores_devices = False
        self._admits_data_classes = admits_data_classes
        # The data classes that have been admitted in that way, by dotted name.
        self._data_classes: dict[str, type] = {}
        # From admit_held(), and not yet called.
        self._finders_of_held: list[Callable[[], Iterable[type]]] = []
        self._way_out = way_out
        self._admitted = allow_list.torch_safe_globals()
        self.allows_all = isinstance(allow, str) and allow == "all"
        # What is allowed, by dotted name. The value is None where only the name was given.
        self._allowed: dict[str, Any] = {}
        # What pickles have found so far because it is allowed, and not listed.
        self._trusted: dict[str, Any] = {}
        is_single = isinstance(allow, (str, type)) or not isinstance(allow, Iterable)
        for item in [allow] if is_single else allow:
            if isinstance(item, str):
                self._allowed.setdefault(item, None)
            elif not hasattr(item, "__qualname__"):
                raise UsageError(f"allow= must be classes, functions or names, not {item!r}")
            else:
                self._allowed[allow_list.name_of(item)] = item
        base = pickle.Unpickler if self.allows_all else _GuardedUnpickler
        members = {
            "find_class": staticmethod(self._find),
            "never_called": self._data_classes.values(),
            "refuse": staticmethod(self._refuse),
        }
        self._unpickler = type("Unpickler", (base,), members)

    def admit(self, classes: Iterable[type]) -> None:
        """Lets pickles use classes that the program uses already."""
        self._admitted.update({allow_list.name_of(kind): kind for kind in classes})

    def admit_held(self, find: Callable[[], Iterable[type]]) -> None:
        """Admits the classes of the caller's objects. They are looked for only if needed."""
        self._finders_of_held.append(find)

    def _is_admitted(self, qualified: str) -> bool:
        """Whether a name is admitted, after looking through the caller's objects if need be."""
        while qualified not in self._admitted and self._finders_of_held:
            held = self._finders_of_held.pop()()
            self.admit(kind for kind in held if kind.__module__ not in _CALLING_MODULES)
        return qualified in self._admitted

    def decode(self, item: bytes, *, on_host: bool = False) -> Any:
        """The value in a zip of torch.save. `on_host` overrides `restores_devices`."""
        if not item.startswith(b"PK\3\4"):
            raise UnsupportedError(
                "it is not in the format of torch.save, so its file is damaged; or a planner of "
                "your own wrote it, and shardkeep.dcp.load needs that planner's counterpart"
            )
        bare, storages = _core.open_value(item)
        if not storages:
            return self.unpickle(bare)
        _core.check_pickle(bare)
        if importlib.util.find_spec("torch") is None:
            unpickler = self._unpickler(io.BytesIO(bare))
            unpickler.persistent_load = numpy_tensors.storage_finder(item, storages)
            return unpickler.load()
        import torch

        # torch.load would hand TorchScript to a loader that takes no unpickler, and does run code.
        # open_value() refuses it too, but torch has a zip reader of its own, which may see more.
        if "constants.pkl" in torch._C.PyTorchFileReader(io.BytesIO(item)).get_all_records():
            raise UnsupportedError("it is TorchScript, which could run code")
        module = types.SimpleNamespace(__name__="pickle", Unpickler=self._unpickler)
        from shardkeep._tree import devices

        place: Any = devices.CurrentDevices() if self.restores_devices and not on_host else "cpu"
        # Indices out of range would make torch's sparse kernels write anywhere.
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.load(io.BytesIO(item), place, pickle_module=module, weights_only=False)

    def unpickle(self, data: bytes) -> Any:
        """The object in a bare pickle, which has no torch storages."""
        _core.check_pickle(data)
        try:
            return _ClasslessUnpickler(io.BytesIO(data)).load()  # many times faster
        except _NeedsClassError:
            return self._unpickler(io.BytesIO(data)).load()

    def container_class(self, name: str, base: type) -> Any:
        """The class that a container was saved from if that is allowed, and otherwise `base`."""
        if self._allowed.get(name) is not None:
            return self._allowed[name]
        # Only a named tuple is sure to be rebuilt from its items, so "all" goes no further.
        if name in self._allowed or (name and self.allows_all and base is tuple):
            module, _, attribute = name.rpartition(".")
            try:
                return getattr(importlib.import_module(module), attribute, base)
            except ImportError:
                return base
        is_held = base is tuple and name and self._is_admitted(name)
        return self._admitted[name] if is_held else base

    def _find(self, module: str, name: str) -> Any:
        """The unpickler's find_class(): what a pickle gets for a name."""
        qualified = allow_list.canonical_name(module, name)
        is_listed = allow_list.is_listed(qualified)
        is_allowed = self.allows_all or qualified in self._allowed
        # NumPy's own array classes need the real ndarray, and not the list's stand-in.
        if qualified == "numpy.ndarray" and any(n.startswith("numpy.") for n in self._allowed):
            return np.ndarray
        if qualified.startswith("torch._utils._rebuild_device_tensor") and "torch" in sys.modules:
            from shardkeep._tree import devices

            return functools.partial(devices.rebuild_on_device, moves=self.restores_devices)
        if is_listed and not (is_allowed and module.startswith("numpy")):
            return allow_list.resolve(qualified)
        if qualified in self._admitted and qualified not in self._allowed:
            return self._admitted[qualified]
        if not is_allowed:
            return self._find_unasked(qualified, module, name)
        found = self._allowed.get(qualified) or _import(module, name)
        if not is_listed:
            self._trusted[qualified] = found
        return found

    def _find_unasked(self, qualified: str, module: str, name: str) -> Any:
        """What a pickle gets for a name that is neither listed nor allowed."""
        if qualified == "builtins.getattr":
            return self._member
        if self._is_admitted(qualified):
            return self._admitted[qualified]
        # Neither an import nor a module's own __getattr__ may run.
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        return self._find_unadmitted(qualified, kind)

    def _find_unadmitted(self, qualified: str, kind: Any) -> Any:
        """What a pickle gets for `kind`, which the program has under a name that is not admitted.

        A class is not refused at once, since the pickle may only want one that is nested in it.
        """
        if not isinstance(kind, type):
            self._refuse(qualified)
        if self._admits_data_classes and isinstance(kind, enum.EnumMeta) and len(kind) > 0:
            return kind
        if self._admits_data_classes and dataclasses.is_dataclass(kind):
            return self._data_classes.setdefault(qualified, kind)
        return _OuterClass(qualified, kind)

    def _member(self, owner: Any, name: str) -> Any:
        """Replaces getattr, by which protocol 2 reaches nested classes and members of enums."""
        allowed = (*self._trusted.values(), *self._allowed.values())
        is_allowed = any(owner is one for one in allowed)
        kind = owner.kind if isinstance(owner, _OuterClass) else owner
        is_public = isinstance(kind, type) and not name.startswith("_")
        if is_public and is_allowed:
            return self._trusted.setdefault(
                f"{allow_list.name_of(kind)}.{name}", getattr(kind, name)
            )
        if is_public and isinstance(owner, enum.EnumMeta) and name in owner.__members__:
            return owner.__members__[name]
        # The methods of any other class are code, and a class within it is checked by itself.
        nested = vars(kind).get(name) if is_public else None
        if not isinstance(nested, type):
            if isinstance(owner, _OuterClass):
                self._refuse(owner.name)
            raise UntrustedError(f"it refers to the attribute {name!r}, which could run code")
        qualified = allow_list.name_of(nested)
        if qualified in self._allowed or self._is_admitted(qualified):
            return nested
        return self._find_unadmitted(qualified, nested)

    def _refuse(self, qualified: str) -> NoReturn:
        raise UntrustedError(
            f"it uses {qualified}, and loading that could run code; if you trust the checkpoint, "
            + self._way_out.format(qualified)
        )


def _import(module: str, name: str) -> Any:
    """Imports an allowed name as pickle does, which knows Python 2's names and nested ones."""
    try:
        return pickle.loads(b"\x80\x04" * ("." in name) + f"c{module}\n{name}\n.".encode())
    except (ImportError, AttributeError) as error:
        raise UnsupportedError(
            f"it uses the class {module}.{name}, which this program does not know ({error}); "
            "install or define it, or leave this key out"
        ) from None


@dataclasses.dataclass(frozen=True)
class _OuterClass:
    """Stands for a class that is not admitted. A pickle may only look up a class within it."""

    name: str
    kind: type


class _NeedsClassError(Exception):
    """A pickle names a class or a function, and so needs the guarded unpickler."""


class _ClasslessUnpickler(pickle.Unpickler):
    """The C unpickler, for pickles of nothing but built-in data."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NeedsClassError


class _GuardedUnpickler(pickle._Unpickler):
    """Python's own unpickler, with checks around the instructions that call or change an object.

    To restrict find_class() is not enough, because a pickle can also set the state of any object
    within its reach. Only the pure Python unpickler lets instructions be replaced. Each Decoder
    makes a subclass that has its find_class, `never_called` and `refuse`.
    """

    stack: list[Any]
    memo: dict[int, Any]
    # Classes whose constructors must not run.
    never_called: Iterable[type]
    refuse: Callable[[str], NoReturn]

    def _load_build(self) -> None:
        """The instruction BUILD, which sets the state of an object."""
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):
            self.stack[-2:] = [checked := _dtype_with_state(target, state)]
            self.memo.update({slot: checked for slot, held in self.memo.items() if held is target})
        elif isinstance(target, (*_SHARED_TYPES, _OuterClass)):
            raise UntrustedError(f"it tries to change {target!r}")
        else:
            _OPCODES[pickle.BUILD[0]](self)
            # Later instructions call these, and would find them in the object's new state.
            attributes = getattr(target, "__dict__", {}) if self.never_called else {}
            for name in ("__setstate__", "add", "append", "extend"):
                self._require_callable(attributes.get(name))

    def _load_reduce(self) -> None:
        """The instruction REDUCE, which calls a function."""
        function, arguments = self.stack[-2:]
        self._require_callable(function)
        # _rebuild_from_type_v2 and NumPy's makers of generators call one of their arguments.
        while getattr(function, "__name__", "") == "_rebuild_from_type_v2":
            function, _, arguments, *_ = arguments
            self._require_callable(function)
        if str(getattr(function, "__module__", "")).startswith("numpy.random"):
            for argument in arguments:
                self._require_callable(argument)
        _OPCODES[pickle.REDUCE[0]](self)
        self._check_outer_class()

    def _instantiate(self, kind: Any, arguments: Any) -> None:
        """The instructions INST and OBJ, which call a class."""
        self._require_callable(kind)
        super()._instantiate(kind, arguments)  # type: ignore[misc]

    def _require_callable(self, function: Any) -> None:
        """Refuses a class that a pickle may find, but not call."""
        if isinstance(function, _OuterClass):
            self.refuse(function.name)
        if any(function is kind for kind in self.never_called):
            self.refuse(allow_list.name_of(function))

    def _check_outer_class(self) -> None:
        """Refuses an _OuterClass on top of the stack, unless it is getattr's first argument."""
        if isinstance(top := self.stack[-1], _OuterClass):
            below = self.stack[-2] if len(self.stack) > 1 else None
            if not isinstance(below, types.MethodType) or below.__func__ is not Decoder._member:
                self.refuse(top.name)

    @staticmethod
    def _checked(opcode: bytes) -> Callable[["_GuardedUnpickler"], None]:
        """An instruction that pushes an object, followed by _check_outer_class()."""

        def load(self: "_GuardedUnpickler") -> None:
            _OPCODES[opcode[0]](self)
            self._check_outer_class()

        return load

    dispatch: ClassVar[dict[int, Any]] = _OPCODES | {
        pickle.BUILD[0]: _load_build,
        pickle.REDUCE[0]: _load_reduce,
        pickle.GLOBAL[0]: _checked(pickle.GLOBAL),
        pickle.STACK_GLOBAL[0]: _checked(pickle.STACK_GLOBAL),
        pickle.BINGET[0]: _checked(pickle.BINGET),
        pickle.LONG_BINGET[0]: _checked(pickle.LONG_BINGET),
    }


def _dtype_with_state(blank: Any, state: Any) -> np.dtype[Any]:
    """A checked dtype with this state. NumPy itself takes the state on trust, and a false one
    makes pointers out of bytes."""
    make, arguments, _ = blank.__reduce__()
    claimed = make(*arguments)
    claimed.__setstate__(state)
    return _rebuilt(claimed)


def _rebuilt(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The same type from NumPy's public constructor, which checks it."""
    if dtype.subdtype is not None:
        return np.dtype((_rebuilt(dtype.subdtype[0]), dtype.subdtype[1]))
    if dtype.fields is None or dtype.names is None:
        return np.dtype(dtype.type if dtype.type.__module__ != "numpy" else dtype.str)
    fields = [dtype.fields[name] for name in dtype.names]
    layout: Any = {
        "names": dtype.names,
        "formats": [_rebuilt(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }
    rebuilt: np.dtype[Any] = np.dtype(layout, align=dtype.isalignedstruct)
    return rebuilt
