import sys
from collections import Counter
from contextlib import suppress
from typing import Any, Literal

from shardkeep import _core
from shardkeep._adapters import Array, Stager, adapt_tree
from shardkeep._adapters.numpy import bytes_array
from shardkeep._call import Call, check_choice, collective
from shardkeep._errors import CheckpointError, about
from shardkeep._paths import PathLike
from shardkeep._state import allow_list, values
from shardkeep._state.tree import Rules, Tree
from shardkeep._storage import StorageOptions

# Of a plain container, for torch_xla's own planner. It is not worth doubling a large one for that.
_LARGEST_SECOND_COPY = 16 << 20
_SHARDED_CLASSES = (".DTensor", ".ShardedTensor", "shardkeep.Sharded")


def save(
    path: PathLike,
    state: Any,
    *,
    group: Any = None,
    timeout: float = _core.DEFAULT_TIMEOUT,
    memory: int = _core.DEFAULT_MEMORY,
    compare: Literal["sample", "full"] = "sample",
    storage_options: StorageOptions = None,
) -> None:
    """Saves `state` to the directory `path`, replacing any checkpoint there in one step.

    All ranks of the group call it together. When it returns, the checkpoint is whole and durable.

    Args:
        path: A directory that the hosts share, one that each has for itself, or a URL.
        state: Any tree of dicts, lists and tuples that holds arrays, picklable values, and
            objects with `state_dict` and `load_state_dict`.
        group: A torch process group, or "self" for this rank alone. By default, all ranks.
        timeout: Seconds for the whole call.
        memory: Bytes of host memory for buffers, and for tensors on their way from a device.
        compare: How replicas above 1 MiB are checked to be equal. Smaller ones always are in full.
        storage_options: For a URL: credentials, an endpoint and the like, if not the environment's.

    Raises:
        CheckpointError: On every rank. `path` then holds the previous checkpoint or the new one.
    """
    with collective("save", path, group, timeout, memory, storage_options) as call:
        check_choice("compare", compare, "sample", "full")
        call.session.enter("collecting the state")
        save_tree(call, Tree(state, Rules.NATIVE), compare_in_full=compare == "full")


def save_tree(
    call: Call,
    tree: Tree,
    *,
    compare_in_full: bool = False,
    is_lenient: bool = False,
    is_deduplicated: bool = False,
) -> _core.SaveResult:
    arrays = adapt_tree(tree, for_load=False)
    refused = tree.refused_in_keys | _add_values(tree, arrays)
    for name, node in refused.items():
        if name.endswith(_SHARDED_CLASSES):
            finding = (
                f"'{tree.name(node)}' is pickled with a {name.rpartition('.')[2]} inside, which "
                "then cannot be loaded on another layout; hold that in a dict or a list, or in an "
                "object with state_dict and load_state_dict methods"
            )
            if not is_lenient:
                raise CheckpointError(finding)
            call.warnings.append(finding)

    stager = Stager(list(arrays.values()), for_load=False)
    result = _core.save(
        call.session,
        call.store,
        tree.to_core(arrays),
        stager,
        call.memory,
        compare_in_full,
        is_lenient,
        is_deduplicated,
    )
    call.warnings += result.warnings
    if refused and tree.rules is Rules.NATIVE:  # only our own load takes allow=
        _warn_of_refused(call, tree, refused)
    return result


def _warn_of_refused(call: Call, tree: Tree, refused: dict[str, int]) -> None:
    safe = allow_list.torch_safe_globals()
    listed = ", ".join(
        f"{name} (in '{tree.name(node)}')" for name, node in refused.items() if name not in safe
    )
    if listed:
        call.warnings.append(f"a load will refuse {listed} unless it is given in allow=")


def _add_values(tree: Tree, arrays: dict[int, Array]) -> dict[str, int]:
    """Returns the classes that a load refuses by default, each with a node that uses it."""
    refused: dict[str, int] = {}
    pickled_below: Counter[int] = Counter()
    # DCP's own planner takes second copies for a sign of torch 2.3, and then misreads some states.
    is_for_xla = tree.rules is Rules.XLA or (
        tree.rules is Rules.NATIVE and "torch_xla" in sys.modules
    )
    for number, node in reversed(list(enumerate(tree.nodes))):
        if node.kind is _core.Kind.VALUE:
            try:
                item, classes = values.encode(node.content)
            except Exception as error:
                raise about(tree.name(number), error) from error
            arrays[number] = bytes_array(item)
            pickled_below[number] = len(item)
            refused.update(dict.fromkeys(classes, number))
        elif is_for_xla and node.is_also_whole and pickled_below[number] <= _LARGEST_SECOND_COPY:
            with suppress(CheckpointError):  # its own class may not pickle, and it is optional
                arrays[number] = bytes_array(values.encode(node.plain_copy)[0])
        pickled_below[node.parent] += pickled_below[number]
    return refused
