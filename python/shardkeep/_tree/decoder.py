"""Reads values back without running any code that the caller has not allowed."""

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
from shardkeep._errors import CheckpointError
from shardkeep._tree import allow_list, numpy_tensors

Allow: TypeAlias = Iterable[Any] | Literal["all"]

_OPCODES: dict[int, Any] = pickle._Unpickler.dispatch
_SHARED_TYPES = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)


# An object of a class from these can call, or fetch, whatever a pickle tells it to.
_CALLING_MODULES = ("_operator", "builtins", "functools", "operator", "types")


class Decoder:
    """Unpickles values with the listed classes and those that the caller allows.

    Args:
        way_out: How to allow a class, for the error that refuses it.
        admits_data_classes: Also admit the data classes and enums that the program has imported.
            A data class gets its fields set, and is never called.
    """

    def __init__(
        self, allow: Allow, way_out: str = "pass allow=[{!r}]", *, admits_data_classes: bool = False
    ) -> None:
        # Whether tensors within values go back to an accelerator, or stay in host memory.
        self.restores_devices = False
        self._admits_data_classes = admits_data_classes
        self._data_classes: dict[str, type] = {}
        self._finders_of_held: list[Callable[[], Iterable[type]]] = []
        self._way_out = way_out
        # Classes that the program uses already, and which so need no leave.
        self._admitted = allow_list.torch_safe_globals()
        self.allows_all = isinstance(allow, str) and allow == "all"
        # By dotted name; None where only the name was given.
        self._allowed: dict[str, Any] = {}
        # What `allow` has let through beyond the list.
        self._trusted: dict[str, Any] = {}
        is_single = isinstance(allow, (str, type)) or not isinstance(allow, Iterable)
        for item in [allow] if is_single else allow:
            if isinstance(item, str):
                self._allowed.setdefault(item, None)
            elif not hasattr(item, "__qualname__"):
                raise CheckpointError(f"allow= must be classes, functions or names, not {item!r}")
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
        self._admitted.update({allow_list.name_of(kind): kind for kind in classes})

    def admit_held(self, find: Callable[[], Iterable[type]]) -> None:
        """Admits the classes of the caller's objects. They are looked for only if needed."""
        self._finders_of_held.append(find)

    def _is_admitted(self, qualified: str) -> bool:
        while qualified not in self._admitted and self._finders_of_held:
            held = self._finders_of_held.pop()()
            self.admit(kind for kind in held if kind.__module__ not in _CALLING_MODULES)
        return qualified in self._admitted

    def decode(self, item: bytes, *, on_host: bool = False) -> Any:
        """The value in a zip of torch.save. `on_host` overrides `restores_devices`."""
        if not item.startswith(b"PK\3\4"):
            raise CheckpointError(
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

        # torch.load would hand this to a loader that takes no unpickler, and does run code.
        if "constants.pkl" in torch._C.PyTorchFileReader(io.BytesIO(item)).get_all_records():
            raise CheckpointError("it is TorchScript, which could run code")
        module = types.SimpleNamespace(__name__="pickle", Unpickler=self._unpickler)
        from shardkeep._tree import devices

        place: Any = devices.CurrentDevices() if self.restores_devices and not on_host else "cpu"
        # Indices out of range would make torch's sparse kernels write anywhere.
        with torch.sparse.check_sparse_tensor_invariants():
            return torch.load(io.BytesIO(item), place, pickle_module=module, weights_only=False)

    def unpickle(self, data: bytes) -> Any:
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
        """For a name that is neither listed nor allowed."""
        if qualified == "builtins.getattr":
            return self._member
        if self._is_admitted(qualified):
            return self._admitted[qualified]
        # Neither an import nor a module's own __getattr__ may run.
        kind = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        return self._judge(qualified, kind)

    def _judge(self, qualified: str, kind: Any) -> Any:
        """For what the program has under a name that is not admitted."""
        if not isinstance(kind, type):
            self._refuse(qualified)
        if self._admits_data_classes and isinstance(kind, enum.EnumMeta) and len(kind) > 0:
            return kind
        if self._admits_data_classes and dataclasses.is_dataclass(kind):
            return self._data_classes.setdefault(qualified, kind)
        return _OuterClass(qualified, kind)

    def _member(self, owner: Any, name: str) -> Any:
        """How protocol 2 reaches a nested class or a member of an enum."""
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
        # The methods of any other class are code, and a class within it is judged by itself.
        nested = vars(kind).get(name) if is_public else None
        if not isinstance(nested, type):
            if isinstance(owner, _OuterClass):
                self._refuse(owner.name)
            raise CheckpointError(f"it refers to the attribute {name!r}, which could run code")
        qualified = allow_list.name_of(nested)
        if qualified in self._allowed or self._is_admitted(qualified):
            return nested
        return self._judge(qualified, nested)

    def _refuse(self, qualified: str) -> NoReturn:
        raise CheckpointError(
            f"it uses {qualified}, and loading that could run code; if you trust the checkpoint, "
            + self._way_out.format(qualified)
        )


def _import(module: str, name: str) -> Any:
    try:
        return pickle.loads(b"\x80\x04" * ("." in name) + f"c{module}\n{name}\n.".encode())
    except (ImportError, AttributeError) as error:
        raise CheckpointError(
            f"it uses the class {module}.{name}, which this program does not know ({error}); "
            "install or define it, or leave this key out"
        ) from None


@dataclasses.dataclass(frozen=True)
class _OuterClass:
    """Stands for a class that is not admitted. A pickle may only look up a class within it."""

    name: str
    kind: type


class _NeedsClassError(Exception):
    pass


class _ClasslessUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NeedsClassError


class _GuardedUnpickler(pickle._Unpickler):
    """Besides calling what it may find, a pickle can set the state of any object within reach."""

    stack: list[Any]
    memo: dict[int, Any]
    # Classes whose constructors must not run.
    never_called: Iterable[type]
    refuse: Callable[[str], NoReturn]

    def _load_build(self) -> None:
        target, state = self.stack[-2:]
        if isinstance(target, np.dtype):
            self.stack[-2:] = [checked := _dtype_with_state(target, state)]
            self.memo.update({slot: checked for slot, held in self.memo.items() if held is target})
        elif isinstance(target, (*_SHARED_TYPES, _OuterClass)):
            raise CheckpointError(f"it tries to change {target!r}")
        else:
            _OPCODES[pickle.BUILD[0]](self)
            # Later instructions call these, and would find them in the object's new state.
            attributes = getattr(target, "__dict__", {}) if self.never_called else {}
            for name in ("__setstate__", "add", "append", "extend"):
                self._require_callable(attributes.get(name))

    def _load_reduce(self) -> None:
        function, arguments = self.stack[-2:]
        self._require_callable(function)
        # These call one of their arguments.
        while getattr(function, "__name__", "") == "_rebuild_from_type_v2":
            function, _, arguments, *_ = arguments
            self._require_callable(function)
        if str(getattr(function, "__module__", "")).startswith("numpy.random"):
            for argument in arguments:
                self._require_callable(argument)
        _OPCODES[pickle.REDUCE[0]](self)
        self._check_outer_class()

    def _instantiate(self, kind: Any, arguments: Any) -> None:
        self._require_callable(kind)
        super()._instantiate(kind, arguments)  # type: ignore[misc]

    def _require_callable(self, function: Any) -> None:
        if isinstance(function, _OuterClass):
            self.refuse(function.name)
        if any(function is kind for kind in self.never_called):
            self.refuse(allow_list.name_of(function))

    def _check_outer_class(self) -> None:
        """It is refused unless it follows getattr, as that function's first argument."""
        if isinstance(top := self.stack[-1], _OuterClass):
            below = self.stack[-2] if len(self.stack) > 1 else None
            if not isinstance(below, types.MethodType) or below.__func__ is not Decoder._member:
                self.refuse(top.name)

    @staticmethod
    def _checked(opcode: bytes) -> Callable[["_GuardedUnpickler"], None]:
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
    """NumPy takes a dtype's state on trust, and a false one makes pointers out of bytes."""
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
