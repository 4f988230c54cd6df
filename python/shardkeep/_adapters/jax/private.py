"""Every use of JAX's private names, which any release of it may take away."""

import functools
import importlib
import sys
from typing import Any

from shardkeep._errors import CheckpointError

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
        raise CheckpointError(
            "JAX's distributed runtime is not running; call jax.distributed.initialize() first, "
            "and wait for background saves before jax.distributed.shutdown(); or pass "
            'group="self" to act alone'
        )
    for method in _CLIENT_METHODS:
        if not hasattr(client, method):
            raise _gone(f"{type(client).__name__}.{method}", purpose)
    return client


def has_started() -> bool:
    """Whether JAX has found its devices, so that to ask about them starts nothing."""
    bridge = sys.modules.get("jax._src.xla_bridge")
    return bool(getattr(bridge, "backends_are_initialized", bool)())


def coordinator_address() -> str:
    purpose = "to choose a network interface"
    return str(_find("jax._src.distributed", "global_state.coordinator_address", purpose))


def with_weak_type(array: Any) -> Any:
    convert = _find("jax._src.lax.lax", "_convert_element_type", "to restore a weakly typed array")
    return convert(array, array.dtype, weak_type=True)


def _find(module: str, path: str, purpose: str) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (ImportError, AttributeError):
        raise _gone(f"{module}.{path}", purpose) from None


def _gone(name: str, purpose: str) -> CheckpointError:
    version = importlib.import_module("jax").__version__
    return CheckpointError(
        f"JAX {version} lacks {name}, which shardkeep needs {purpose}; upgrade shardkeep, or "
        "use JAX 0.10"
    )
