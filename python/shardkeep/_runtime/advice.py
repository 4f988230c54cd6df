"""The words with which a front end tells its users the way out of a failure.

Python's callers and the command spell the same option differently, so no message that both can see
spells one itself. core/base/advice.h lists the situations for which the core asks for advice.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from shardkeep import _core
from shardkeep._core import Advice


@dataclass(frozen=True, kw_only=True)
class OptionNames:
    """How a front end spells the options that Python's own messages name. These are Python's."""

    storage_options: str = "storage_options="
    # The storage option that asks for access without credentials, with its value.
    anonymous: str = 'storage_options={"anonymous": True}'
    timeout: str = "timeout="


_option_names = OptionNames()


def use_advice(table: Mapping[Advice, str], names: OptionNames) -> None:
    """Sets the front end's words for all later messages of this process, the core's included."""
    global _option_names
    _option_names = names
    _core.set_advice(dict(table))


def option_names() -> OptionNames:
    """The spellings of the front end that is in use."""
    return _option_names


PYTHON_ADVICE = {
    Advice.RAISE_TIMEOUT: "raise timeout=",
    Advice.RAISE_PROGRESS_TIMEOUT: (
        "raise the process group's timeout or shardkeep.install(timeout=)"
    ),
    Advice.ACT_ALONE: ('every rank must make the call, or pass group="self" to act alone'),
    Advice.NAME_NETWORK: (
        "if torch's hosts reach each other on another network interface, name it in "
        "GLOO_SOCKET_IFNAME"
    ),
    Advice.PASS_SAME_PATH: (
        'pass the same path on all, or group="self" (to DCP, no_dist=True) for a checkpoint of '
        "one rank alone"
    ),
    Advice.PREFER_NATIVE: (
        'pass the path of that file for the one, or prefer="shardkeep" for the other'
    ),
    Advice.PREFER_STOCK: (
        'pass the path of that file for the one, or prefer="stock" for the other'
    ),
    Advice.PREFER_EITHER: (
        'pass prefer="shardkeep" for the earlier one, or prefer="stock" for the later'
    ),
    Advice.PREFER_ON_LOAD: ('a load has to choose this checkpoint with prefer="shardkeep"'),
    Advice.JOIN_GROUP: (
        "if others hold the rest, call torch.distributed.init_process_group or "
        "jax.distributed.initialize first"
    ),
    Advice.MARK_PER_RANK: "if this is meant, wrap such state in shardkeep.PerRank",
    Advice.MARK_PER_RANK_OR_SHARDED: (
        "wrap it in shardkeep.PerRank if each rank has its own, or in shardkeep.Sharded if these "
        "are parts of one tensor"
    ),
    Advice.COPIES_ARE_PRIVATE: ("copies=2 is for directories that are private to each host"),
    Advice.CAST: "pass cast=True to convert it",
    Advice.CAST_NARROWED: (
        "JAX narrows it while its 64-bit mode is off, so set jax_enable_x64, or pass cast=True to"
        " convert it"
    ),
    Advice.DEQUANTIZE: "pass dequantize=True to apply the scales",
    Advice.SAME_KEY_TYPE: "make it with the same impl=",
    Advice.RECEIVE_ANYTHING: "put None here to receive whatever was saved",
    Advice.SKIP_OR_LIST_PER_RANK: (
        'pass per_rank="skip" to leave it, or put PerRank(None) in its place and pass '
        'per_rank="all" for a list by rank'
    ),
    Advice.LIST_PER_RANK: ('put None in its place and pass per_rank="all", for a list by rank'),
    Advice.CHOOSE_VERSION: ('from_rank="lowest" takes the first, and from_rank=N that of rank N'),
    Advice.CHOOSE_SAVED_RANK: 'choose one of those ranks, or from_rank="lowest"',
    Advice.IGNORE_UNEXPECTED: ("pass ignore_unexpected=True to load the state without those keys"),
    Advice.START_MOMENTS_FRESH: "pass partial=True to start those parameters fresh",
    Advice.RENAME: "if keys have new names, shardkeep.load takes rename=",
    Advice.RENAME_OR_EXCLUDE: "rename that too, or leave it out with exclude=",
    Advice.STRICT_REFUSES: "install(strict=True) does not allow this",
    Advice.CHOOSE_STEP: "choose a step with step=",
    Advice.LEAVE_STEP_OUT: "check the path, or leave step= out",
    Advice.RECORD_METRIC: ("pass metric= to the Manager's save, or choose a step by its number"),
    Advice.ASK_MANAGER_FOR_BEST: (
        "ask a Manager with best= for its best_step(), and pass that number"
    ),
    Advice.LOAD_DIRECTLY: (
        "pass the root of the run, load that with shardkeep.load, or give a new run a directory "
        "of its own"
    ),
    Advice.START_NEW_RUN: ("check the path, or pass missing_ok=True to start a new run"),
    Advice.FALL_BACK: "to pass over damaged steps, pass fall_back=True",
    Advice.ROLL_BACK: (
        "go on from restore(), go back with restore(step=), or give a new run a root of its own"
    ),
    Advice.KEEP_RANKING: "leave best= out, or give a new run a root of its own",
    Advice.SAME_SCHEDULE: ("pass the same every=, every_seconds= and signals= on all"),
    Advice.WATCH_SIGNAL: ("pass the signal in signals=, and the manager saves the step itself"),
    Advice.MANAGE_ALONE: 'make a manager of its own with group="self"',
}
