"""Wrappers that tell shardkeep how a part of the state is spread over the ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass
class PerRank(Generic[T]):
    """State of which each rank has its own, such as a data loader's position.

    `value` may be any state, of any size. A load at the same world size gives each rank its own
    back, in `value`. At another world size the load needs `per_rank=`.
    """

    __module__ = "shardkeep"

    value: T


class Sharded:
    """The pieces that this rank holds of one tensor, for a framework that has no adapter.

    `pieces` pairs each piece's offsets within `shape` with a NumPy array or a torch tensor. A load
    fills those in place. Ranks may hold the same piece, and one rank may hold a piece twice.
    `dtype` is needed only on a rank that holds no piece.
    """

    __module__ = "shardkeep"

    def __init__(
        self,
        shape: Sequence[int],
        pieces: Iterable[tuple[Sequence[int], Any]],
        *,
        dtype: Any = None,
    ) -> None:
        self.shape = shape
        self.pieces = list(pieces)
        self.dtype = dtype

    def __repr__(self) -> str:
        return f"Sharded({self.shape!r}, {self.pieces!r})"
