"""What running a user's save planner has in common with running a load planner."""

import pickle
from collections.abc import Callable
from typing import Any

from shardkeep._call import Call


def plan_together(call: Call, own: Any, decide: Callable[[list[Any]], list[Any]]) -> Any:
    """Rank 0 passes what all ranks give to `decide`, and each gets its element of the result."""

    def on_rank_0(messages: list[bytes]) -> list[bytes]:
        return [pickle.dumps(reply) for reply in decide([pickle.loads(one) for one in messages])]

    return pickle.loads(call.session.route(pickle.dumps(own), on_rank_0))
