"""Every use of JAX's private names, which any release of it may take away.

Importing this module does not import JAX.
"""

import functools
import importlib
import sys
from typing import Any

from shardkeep._errors import UnsupportedError, UsageError

_CLIENT_METHODS = (
    "key_value_delete",
    "key_value_set_bytes",
    "key_value_try_get_bytes",
)


def coordination_client() -> Any:
    """The key-value store that jax.distributed.initialize() connects to."""
    purpose = "to reach the other processes"
    client = _find("jax._src.distributed", "global_state.client", purpose)
    if client is None:
        raise UsageError(
            "JAX's distributed runtime is not running; call jax.distributed.initialize() first, "
            "and wait for background saves before jax.distributed.shutdown(); or pass "
            'group="self" to act alone'
        )
    for method in _CLIENT_METHODS:
        if not hasattr(client, method):
            raise _missing_name(f"{type(client).__name__}.{method}", purpose)
    return client


def has_started() -> bool:
    """True if JAX has started its backends. Until then, asking about devices would start them."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "backends_are_initialized", bool)())


def coordinator_address() -> str:
    """The host and port that jax.distributed.initialize() has connected to."""
    purpose = "to choose a network interface"
    return str(_find("jax._src.distributed", "global_state.coordinator_address", purpose))


def with_weak_type(array: Any) -> Any:
    """The same array, weakly typed, as one that is made of a Python number is."""
    convert = _find("jax._src.lax.lax", "_convert_element_type", "to restore a weakly typed array")
    return convert(array, array.dtype, weak_type=True)


def _find(module: str, path: str, purpose: str) -> Any:
    """The object at a dotted path in a module. If it is gone, the error names `purpose`."""
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        raise _missing_name(f"{module}.{path}", purpose) from None


def _missing_name(name: str, purpose: str) -> UnsupportedError:
    version = importlib.import_module("jax").__version__
    return UnsupportedError(
        f"JAX {version} lacks {name}, which shardkeep needs {purpose}; upgrade shardkeep, or "
        "use JAX 0.10"
    )
