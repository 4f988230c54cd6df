"""The control rounds that running a user's save planner or load planner takes."""

import pickle
from collections.abc import Callable
from typing import Any

from shardkeep._errors import CheckpointError, explain
from shardkeep._runtime.collective import Call

# Takes one object from each rank, and returns one for each rank.
_Decide = Callable[[list[Any]], list[Any]]


def gather_scatter(call: Call, message: Any, decide: _Decide) -> Any:
    """Collective. Rank 0 calls `decide` on the messages, and each rank gets its own reply."""

    def on_rank_0(messages: list[bytes]) -> list[bytes]:
        return [pickle.dumps(reply) for reply in decide(list(map(pickle.loads, messages)))]

    return pickle.loads(call.session.gather_scatter(pickle.dumps(message), on_rank_0))


def plan_globally(call: Call, local_plan: Any, create_global_plan: _Decide) -> Any:
    """Collective. `gather_scatter` for the user's code, whose failure is blamed on the planner."""

    def decide(local_plans: list[Any]) -> list[Any]:
        try:
            return create_global_plan(local_plans)
        except Exception as error:
            raise CheckpointError(f"the planner failed on rank 0: {explain(error)}") from error

    return gather_scatter(call, local_plan, decide)
