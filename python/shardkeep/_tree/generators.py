"""Random generators, which are saved and restored as Stateful objects are."""

import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Accessors(NamedTuple):
    """An object's counterparts of state_dict() and load_state_dict()."""

    get: Callable[[], Any]
    set: Callable[[Any], object]


def accessors_of(thing: Any) -> Accessors | None:
    """The accessors of a generator of Python, NumPy or torch. None for any other object.

    The modules `random` and `numpy.random` stand for their global generators.
    """
    if thing is random or type(thing) is random.Random:
        return Accessors(thing.getstate, thing.setstate)
    if issubclass(type(thing), getattr(sys.modules.get("torch"), "Generator", ())):
        return Accessors(thing.get_state, thing.set_state)
    if "numpy.random" not in sys.modules:
        return None
    if thing is np.random or type(thing) is np.random.RandomState:
        return Accessors(lambda: thing.get_state(legacy=False), thing.set_state)
    if type(thing) is np.random.Generator:
        bits = thing.bit_generator
        return Accessors(lambda: bits.state, lambda state: setattr(bits, "state", state))
    return None
