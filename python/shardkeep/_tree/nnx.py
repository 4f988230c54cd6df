"""Flax NNX's modules, optimizers and random streams. Unlike other pytrees, they are mutable."""

import sys
from typing import Any


def is_mutable(thing: Any) -> bool:
    """Whether `thing` is an NNX object, which a load updates in place."""
    nnx = sys.modules.get("flax.nnx")
    return isinstance(thing, getattr(nnx, "Pytree", ()))


def update(original: Any, loaded: Any) -> None:
    """Gives the variables of `original` the values of those in `loaded`, a copy of it."""
    nnx = sys.modules["flax.nnx"]
    nnx.update(original, nnx.state(loaded))
