"""What a value's pickle may refer to by default: types that only hold data."""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from shardkeep import _core
from shardkeep._tree import numpy_tensors

_NAMES_BY_MODULE = {
    "_io": "BytesIO",
    "argparse": "Namespace",
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str "
    "object tuple Ellipsis",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "numpy": "dtype",
    "pathlib": "Path PosixPath PurePosixPath",
    "types": "SimpleNamespace",
    "torch": "Size Tensor device per_channel_affine per_tensor_affine qint8 qint32 quint8",
    "torch.storage": "UntypedStorage",
    "torch._tensor": "_rebuild_from_type_v2",
    "torch.nn.parameter": "Parameter UninitializedBuffer UninitializedParameter",
    "torch.serialization": "_get_layout",
    "torch.torch_version": "TorchVersion",
    "torch._utils": "_rebuild_parameter _rebuild_parameter_with_state _rebuild_tensor_v2 "
    "_rebuild_device_tensor_from_cpu_tensor _rebuild_device_tensor_from_numpy _rebuild_qtensor "
    "_rebuild_sparse_tensor _rebuild_tensor_v3 _rebuild_wrapper_subclass",
}
_LISTED = {f"{m}.{name}" for m, names in _NAMES_BY_MODULE.items() for name in names.split()}

# The same things as pickle protocol 2, and other versions of Python and NumPy, name them.
_MODULE_ALIASES = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "pathlib._local": "pathlib",
}
_BUILTIN_ALIASES = {"long": "int", "unicode": "str", "xrange": "range"}


def canonical_name(module: str, name: str) -> str:
    """The one dotted name for all the ways in which pickles name a class or a function."""
    module = _MODULE_ALIASES.get(module, module)
    return f"{module}.{_BUILTIN_ALIASES.get(name, name) if module == 'builtins' else name}"


def _empty_array(kind: Any, *_: Any) -> Any:
    """The blank array whose state a pickle then sets."""
    return np.ndarray.__new__(kind if isinstance(kind, type) else np.ndarray, 0, np.int8)


def _numpy_scalar(dtype: np.dtype[Any], data: bytes) -> Any:
    """A scalar from its bytes. np.frombuffer refuses a dtype that holds objects."""
    return np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()


def _new_object(kind: type, base: Any, state: Any) -> Any:
    """Makes an object as pickle protocol 1 does. No constructor of `kind` runs."""
    if base is object:
        return object.__new__(kind)
    if base not in (dict, float, int, list, set, str, tuple):
        raise TypeError(f"an object of {name_of(kind)} cannot be made from {base!r}")
    made = base.__new__(kind, state)
    if base in (dict, list, set):
        base.__init__(made, state)
    return made


# Each stand-in takes the place of a callable that can do more than its pickles need. np.ndarray,
# for one, would make object references out of any bytes.
_STAND_INS: dict[str, Any] = {
    "_codecs.encode": lambda text, _encoding: text.encode("latin-1"),
    "copyreg._reconstructor": _new_object,
    "numpy.ndarray": "numpy.ndarray",
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray.scalar": _numpy_scalar,
}
# What takes the place of torch's callables where torch is not installed.
_WITHOUT_TORCH: dict[str, Callable[..., Any]] = {
    "torch.Size": tuple,
    "torch.torch_version.TorchVersion": str,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda tensor, *_: tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": lambda array, *_: array,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_tensor_v2": numpy_tensors.rebuild_v2,
    "torch._utils._rebuild_tensor_v3": numpy_tensors.rebuild_v3,
}


def is_listed(qualified: str) -> bool:
    """Whether a pickle may use this canonical name without allow=."""
    module, _, name = qualified.rpartition(".")
    is_dtype = module in ("torch", "ml_dtypes", "numpy") and _core.dtype_size(name) > 0
    is_storage = module == "torch" and name.endswith("Storage")
    return is_dtype or is_storage or qualified in _LISTED or qualified in _STAND_INS


def torch_safe_globals() -> dict[str, Any]:
    """What the program and its libraries have told torch.load to trust, by dotted name."""
    listed: list[Any] = getattr(sys.modules.get("torch.serialization"), "get_safe_globals", list)()
    pairs = (item if isinstance(item, tuple) else (item, name_of(item)) for item in listed)
    return {name: item for item, name in pairs}


def name_of(thing: Any) -> str:
    """The canonical name of a class or a function."""
    return canonical_name(thing.__module__, thing.__qualname__)


def resolve(qualified: str) -> Any:
    """The object for a listed name. Without torch, its tensors are NumPy's, and the rest plain."""
    if qualified in _STAND_INS:
        return _STAND_INS[qualified]
    module, _, name = qualified.rpartition(".")
    if name.endswith("Storage"):  # torch.load knows the typed ones, and asks this for its dtype
        torch = sys.modules.get("torch")
        return name if torch is None else types.SimpleNamespace(dtype=torch.uint8)
    try:
        return getattr(importlib.import_module(module), name)
    except ModuleNotFoundError:
        if module != "torch" and qualified not in _WITHOUT_TORCH:
            raise
        return _WITHOUT_TORCH.get(qualified, name)
