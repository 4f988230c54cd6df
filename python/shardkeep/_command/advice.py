"""How the command spells its options in the messages that it shares with the Python API."""

from collections.abc import Iterator
from contextlib import contextmanager

from shardkeep._core import Advice, ConvertOptionNames
from shardkeep._runtime.advice import PYTHON_ADVICE, OptionNames, use_advice

# Only the situations that a verb can meet. core/base/advice.h describes them.
_COMMAND_ADVICE = {
    Advice.RAISE_TIMEOUT: "raise --timeout",
    Advice.ACT_ALONE: "every rank must run the command, or unset WORLD_SIZE to act alone",
    Advice.PASS_SAME_PATH: "pass the same path on all",
    Advice.PREFER_NATIVE: (
        "pass the path of that file for the one, or --prefer shardkeep for the other"
    ),
    Advice.PREFER_STOCK: "pass the path of that file for the one, or --prefer stock for the other",
    Advice.PREFER_EITHER: (
        "pass --prefer shardkeep for the earlier one, or --prefer stock for the later"
    ),
    Advice.PREFER_ON_LOAD: "a later command has to choose this checkpoint with --prefer shardkeep",
    Advice.DEQUANTIZE: "pass --dequantize to apply the scales",
    Advice.CHOOSE_VERSION: "--from-rank lowest takes the first, and --from-rank N that of rank N",
    Advice.CHOOSE_SAVED_RANK: "choose one of those ranks, or --from-rank lowest",
    Advice.RENAME_OR_EXCLUDE: "rename that too, or leave it out with --exclude",
    Advice.CHOOSE_STEP: "choose a step with --step",
    Advice.LEAVE_STEP_OUT: "check the path, or leave --step out",
    Advice.RECORD_METRIC: "choose a step by its number",
    Advice.ASK_MANAGER_FOR_BEST: "choose a step by its number; `shardkeep inspect` has the metrics",
}

_COMMON_FLAGS = OptionNames(
    storage_options="--storage-option",
    anonymous="--storage-option anonymous=true",
    timeout="--timeout",
)

CONVERT_FLAGS = ConvertOptionNames(
    prefix="--prefix",
    exclude="--exclude",
    rename="--rename",
    config_from="--config-from",
    force="--force",
)


@contextmanager
def advising_with_flags() -> Iterator[None]:
    """Makes all messages of this process name flags in the body, and Python's keywords after it."""
    use_advice(_COMMAND_ADVICE, _COMMON_FLAGS)
    try:
        yield
    finally:
        use_advice(PYTHON_ADVICE, OptionNames())
