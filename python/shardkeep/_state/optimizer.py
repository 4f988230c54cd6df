"""What it takes to load into a torch optimizer that has not stepped, or has stepped otherwise."""

from collections.abc import Mapping
from typing import Any

from shardkeep._errors import CheckpointError

_ADAM = "step exp_avg exp_avg_sq"
# What torch's own optimizers keep for every parameter that they have updated. All but the scalars
# have the parameter's shape.
_MOMENTS = {
    "Adadelta": "step square_avg acc_delta",
    "Adagrad": "step sum",
    "Adam": _ADAM,
    "AdamW": _ADAM,
    "Adamax": "step exp_avg exp_inf",
    "ASGD": "step eta mu ax",
    "Muon": "momentum_buffer",
    "NAdam": f"{_ADAM} mu_product",
    "RAdam": _ADAM,
    "RMSprop": "step square_avg",
    "Rprop": "step prev step_size",
    "SGD": "momentum_buffer",
    "SparseAdam": _ADAM,
}


def has_usual_form(state: Any) -> bool:
    return isinstance(state, Mapping) and "state" in state and "param_groups" in state


def parameters_by_key(optimizer: Any, saved_groups: Any) -> dict[str, Any]:
    """By the text of their keys in the saved state, which are numbers or names."""
    saved = [len(group["params"]) for group in saved_groups]
    own = [len(group["params"]) for group in optimizer.param_groups]
    if saved != own:
        raise CheckpointError(
            f"its groups had {saved} parameters when it was saved, but have {own} here; build the "
            "optimizer as it was built then, or leave it out"
        )
    saved_names, names = (
        [name for group in groups for name in group.get("param_names", ())]
        for groups in (saved_groups, optimizer.param_groups)
    )
    if saved_names != names and sorted(saved_names) == sorted(names):
        old, new = next(pair for pair in zip(saved_names, names, strict=True) if pair[0] != pair[1])
        raise CheckpointError(
            f"it has '{new}' where '{old}' was saved; give the optimizer its parameters in "
            "the order that they had"
        )
    return {
        str(key): parameter
        for theirs, ours in zip(saved_groups, optimizer.param_groups, strict=True)
        for key, parameter in zip(theirs["params"], ours["params"], strict=True)
    }


def require_fit(optimizer: Any, key: Any, parameter: Any, shapes: Mapping[Any, Any]) -> None:
    """`shapes` has all that was saved for a parameter: for each tensor its shape, or else None."""
    kind = type(optimizer)
    if not kind.__module__.startswith("torch.optim") or not shapes:
        return
    for name in _MOMENTS.get(kind.__name__, "").split():
        if name not in shapes:
            raise CheckpointError(
                f"the checkpoint has no '{name}' for parameter {key}, which {kind.__name__} needs; "
                "use the kind of optimizer that was saved, or leave it out"
            )
        if shapes[name] and list(shapes[name]) != list(parameter.shape):
            raise CheckpointError(
                f"'{name}' of parameter {key} has the shape {tuple(shapes[name])} in the "
                f"checkpoint, but that parameter is {tuple(parameter.shape)} here; give the "
                "optimizer its parameters in the order that they had"
            )


def restore(optimizer: Any, saved: Any, *, cast: bool) -> None:
    if not has_usual_form(saved):
        optimizer.load_state_dict(saved)
        return
    # DCP turns the numbers of the parameters into text, which torch would match with none.
    keys = {str(key): key for group in saved["param_groups"] for key in group["params"]}
    state = {keys.get(str(key), key): moments for key, moments in saved["state"].items()}
    optimizer.load_state_dict({**saved, "state": state})
    if cast:
        return
    # torch gives all moments the dtype of their parameter, which rounds master weights.
    for key, parameter in parameters_by_key(optimizer, saved["param_groups"]).items():
        loaded = optimizer.state.get(parameter, {})
        for name, tensor in state.get(keys[key], {}).items():
            if name != "step" and _dtype_of(loaded.get(name)) not in (None, _dtype_of(tensor)):
                loaded[name] = tensor.to(loaded[name].device)


def _dtype_of(thing: Any) -> Any:
    return thing.dtype if hasattr(thing, "is_floating_point") else None
