"""One view of the torch optimizers that keep their state by parameter, however they key it."""

import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardkeep._tree.held import optimizers_held_by

# The fields of a group that list its parameters. All others are its options, such as "lr".
_MEMBER_FIELDS = ("params", "param_names")


class Parameter(NamedTuple):
    """A parameter of a live optimizer."""

    # Its key in the optimizer's own state_dict(): a position or a name.
    key: Any
    # None if the optimizer keys it by name, and does not show which tensor that is.
    tensor: Any
    # What the optimizer itself calls it, or "".
    own_name: str
    group: int
    # False if another rank keeps its moments, as under ZeroRedundancyOptimizer.
    is_local: bool = True


class LiveOptimizer:
    """An optimizer whose state dict has "state" by parameter, and "param_groups" that list them.

    Attributes:
        optimizer: The Stateful object in the caller's state, which may be a wrapper.
        state_dict: Its state in torch's form, with this rank's moments.
        parameters: Its parameters, each once, in the order of its groups.
        stepper: The optimizer that holds the moments: `optimizer` itself, or ZeRO's inner one.
    """

    def __init__(self, optimizer: Any, state_dict: Any, parameters: list[Parameter]) -> None:
        self.optimizer = self.stepper = optimizer
        self.state_dict = state_dict
        self.parameters = parameters

    @staticmethod
    def of(optimizer: Any, state_dict: Any) -> "LiveOptimizer | None":
        """The view of a Stateful object that is an optimizer, or a wrapper around one.

        None if its state has another form, or if it is a wrapper that has given names to the
        parameters itself.
        """
        if not isinstance(state_dict, Mapping) or not isinstance(state_dict.get("state"), Mapping):
            return None
        groups = state_dict.get("param_groups")
        if not isinstance(groups, list) or not all(_lists_keys(group) for group in groups):
            return None
        keys = [key for group in groups for key in group["params"]]
        base = getattr(sys.modules.get("torch.optim"), "Optimizer", ())
        is_optimizer = isinstance(optimizer, base)
        live_groups = _groups_behind(optimizer, is_optimizer=is_optimizer)
        if is_optimizer and keys and all(isinstance(key, str) for key in keys):
            parameters = _keyed_by_name(optimizer, live_groups, state_dict)
        elif (
            live_groups
            and _sizes(groups) == _sizes(live_groups)
            and all(type(k) is int for k in keys)
        ):
            parameters = _keyed_by_position(live_groups, groups)
        else:
            return None
        kind = _ZeroOptimizer if is_zero(optimizer) else LiveOptimizer
        return kind(optimizer, state_dict, parameters)

    @property
    def has_own_keys(self) -> bool:
        """Whether the optimizer keys its state by names of its own, and not by position."""
        return any(isinstance(parameter.key, str) for parameter in self.parameters)

    @property
    def has_lazy_parameters(self) -> bool:
        """Whether a parameter is a lazy module's, and has no shape yet."""
        is_lazy = sys.modules["torch"].nn.parameter.is_lazy
        return any(is_lazy(parameter.tensor) for parameter in self.parameters)

    def load(self, state_dict: dict[str, Any], *, keeps_dtypes: bool) -> None:
        """Restores the optimizer from a state dict that has its own keys and groups.

        With `keeps_dtypes`, each moment ends up with the dtype that it has in `state_dict`.
        """
        self._load_state_dict(state_dict)
        if not keeps_dtypes:
            return
        for stepper in (self.stepper, *optimizers_held_by(self.stepper)):
            state = getattr(stepper, "state", {})
            for parameter in self.parameters:
                if parameter.tensor in state and parameter.key in state_dict["state"]:
                    saved = state_dict["state"][parameter.key]
                    state[parameter.tensor] = _undo_casts(state[parameter.tensor], saved)

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state_dict)


class _ZeroOptimizer(LiveOptimizer):
    """ZeroRedundancyOptimizer. Each rank has an inner optimizer for its share of the parameters."""

    def __init__(self, optimizer: Any, state_dict: Any, parameters: list[Parameter]) -> None:
        local = {id(tensor) for group in optimizer.optim.param_groups for tensor in group["params"]}
        marked = [one._replace(is_local=id(one.tensor) in local) for one in parameters]
        super().__init__(optimizer, state_dict, marked)
        self.stepper = optimizer.optim

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Gives the inner optimizer this rank's moments, and both optimizers the options."""
        outer_keys = {id(parameter.tensor): parameter.key for parameter in self.parameters}
        inner: dict[str, Any] = {
            "state": {},
            "param_groups": self.stepper.state_dict()["param_groups"],
        }
        for number, loaded in enumerate(state_dict["param_groups"]):
            group = inner["param_groups"][number]
            group.update(options_of(loaded))
            self.optimizer.param_groups[number].update(options_of(loaded))
            tensors = self.stepper.param_groups[number]["params"]
            for key, tensor in zip(group["params"], tensors, strict=True):
                if outer_keys[id(tensor)] in state_dict["state"]:
                    inner["state"][key] = state_dict["state"][outer_keys[id(tensor)]]
        self.stepper.load_state_dict(inner)


def is_zero(optimizer: Any) -> bool:
    """Whether an object is a ZeroRedundancyOptimizer that has an inner optimizer of its own."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    is_one = isinstance(optimizer, getattr(module, "ZeroRedundancyOptimizer", ()))
    return is_one and not optimizer._overlap_with_ddp


def zero_state_dict(optimizer: Any) -> dict[str, Any]:
    """The state dict of a ZeroRedundancyOptimizer, with only this rank's moments.

    Its own state_dict() would need all state gathered on one rank first.
    """
    groups, state, position = [], {}, 0
    for group in optimizer.param_groups:
        positions = range(position, position + len(group["params"]))
        position += len(positions)
        groups.append(group | {"params": list(positions)})
        for key, tensor in zip(positions, group["params"], strict=True):
            if tensor in optimizer.optim.state:
                state[key] = optimizer.optim.state[tensor]
    return {"state": state, "param_groups": groups}


def options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    """A group without the fields that list its parameters."""
    return {field: value for field, value in group.items() if field not in _MEMBER_FIELDS}


def _lists_keys(group: Any) -> bool:
    return isinstance(group, Mapping) and isinstance(group.get("params"), list)


def _sizes(groups: list[Any]) -> list[int]:
    return [len(group["params"]) for group in groups]


def _groups_behind(stateful: Any, *, is_optimizer: bool) -> list[Any]:
    """The groups of an optimizer, or of the only one that a wrapper holds. Otherwise none."""
    if is_optimizer and hasattr(stateful, "param_groups"):
        return list(stateful.param_groups)
    held = [getattr(one, "param_groups", None) for one in optimizers_held_by(stateful)]
    return list(held[0] or ()) if held and all(groups is held[0] for groups in held) else []


def _keyed_by_position(live_groups: list[Any], groups: list[Any]) -> list[Parameter]:
    """The parameters of an optimizer that numbers them. One that is listed twice counts once."""
    parameters: dict[int, Parameter] = {}
    for number, (packed, group) in enumerate(zip(groups, live_groups, strict=True)):
        names = packed.get("param_names") or [""] * len(packed["params"])
        for key, tensor, name in zip(packed["params"], group["params"], names, strict=True):
            parameters.setdefault(key, Parameter(key, tensor, str(name), number))
    return list(parameters.values())


def _keyed_by_name(optimizer: Any, live_groups: list[Any], state_dict: Any) -> list[Parameter]:
    """The parameters of an optimizer that names them.

    Its groups may list the names sorted, so a position there says nothing about a tensor.
    """
    known = getattr(optimizer, "params", None)  # as torchrec's KeyedOptimizer has them
    tensors = dict(known) if isinstance(known, Mapping) else {}
    for group in live_groups:
        tensors.update(zip(group.get("param_names", ()), group["params"], strict=False))
    return [
        Parameter(key, tensors.get(key), key, number)
        for number, group in enumerate(state_dict["param_groups"])
        for key in group["params"]
    ]


def _undo_casts(loaded: Any, saved: Any, *, is_top: bool = True) -> Any:
    """Returns `loaded`, or what takes its place, with the dtypes and strings of `saved`.

    torch's load_state_dict gives every tensor of the state its parameter's dtype, and mangles every
    string. This takes those changes back, at any depth.
    """
    torch = sys.modules["torch"]
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, str):
        return saved
    if isinstance(saved, Mapping) and isinstance(loaded, dict):
        # torch leaves the step as it is, unless a fused kernel needs it in float32.
        for key in saved.keys() & loaded.keys() - ({"step"} if is_top else set()):
            loaded[key] = _undo_casts(loaded[key], saved[key], is_top=False)
    elif type(saved) in (list, tuple) and type(loaded) is type(saved) and len(saved) == len(loaded):
        pairs = zip(loaded, saved, strict=True)
        return type(saved)(_undo_casts(*pair, is_top=False) for pair in pairs)
    return loaded
