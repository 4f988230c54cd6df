"""What running a user's save planner has in common with running a load planner."""

import pickle
from collections.abc import Callable
from typing import Any

from shardkeep._errors import CheckpointError, explain
from shardkeep._runtime.collective import Call


def plan_together(call: Call, own: Any, decide: Callable[[list[Any]], list[Any]]) -> Any:
    """Rank 0 passes what all ranks give to `decide`, and each gets its element of the result."""

    def on_rank_0(messages: list[bytes]) -> list[bytes]:
        try:
            replies = decide([pickle.loads(message) for message in messages])
        except Exception as error:
            raise CheckpointError(f"the planner failed on rank 0: {explain(error)}") from error
        return [pickle.dumps(reply) for reply in replies]

    return pickle.loads(call.session.route(pickle.dumps(own), on_rank_0))
