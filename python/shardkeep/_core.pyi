"""The C++ core. Arrays are passed as bare addresses: the caller keeps their memory alive."""

import enum
from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias, type_check_only

import numpy as np
from numpy.typing import NDArray

DEFAULT_MEMORY: int
DEFAULT_TIMEOUT: float
MAX_NESTING: int
CRC_KERNEL: str

class Error(Exception): ...

class KeyKind(enum.Enum):
    TEXT = 0
    INTEGER = 1
    PICKLED = 2

class Kind(enum.Enum):
    MAPPING = 0
    LIST = 1
    TUPLE = 2
    TENSOR = 3
    VALUE = 4
    PER_RANK = 5

class Fit(enum.Enum):
    EXACT = 0
    GROWS = 1
    FOLLOWS = 2
    TAKES_ALL = 3

class PerRankPolicy(enum.Enum):
    REFUSE = 0
    SKIP = 1
    ALL = 2

_Dims: TypeAlias = Sequence[int]
# kind, text, pickle in hexadecimal
_Key: TypeAlias = tuple[KeyKind, str, str]
# parent, key, kind, type, array, fit
_Node: TypeAlias = tuple[int, _Key, Kind, str, int, Fit]
# parent, key, kind, type, stored array, target node, in place
_ResultNode: TypeAlias = tuple[int, _Key, Kind, str, int, int, bool]
# offsets, sizes, address, strides in bytes
_Shard: TypeAlias = tuple[_Dims, _Dims, int, _Dims]
# dtype, shape, shards, staged bytes, device identity
_Array: TypeAlias = tuple[str, _Dims, Sequence[_Shard], int, str]
# peer, buffer
_Transfer: TypeAlias = tuple[int, NDArray[np.uint8]]

@type_check_only
class _Stager(Protocol):
    def stage(self, numbers: list[int], /) -> Sequence[Sequence[tuple[int, _Dims]]]: ...
    def release(self, numbers: list[int], /) -> None: ...

@type_check_only
class _Pending(Protocol):
    result: Any
    failure: str | None
    def wait(self, seconds: float, /) -> bool: ...

@type_check_only
class _Peers(Protocol):
    def set(self, entries: list[tuple[str, bytes]], /) -> _Pending: ...
    def get(self, keys: list[str], /) -> _Pending: ...
    def erase(self, keys: list[str], /) -> _Pending: ...
    # Its result has exchange(send: _Transfer | None, receive: _Transfer | None) -> _Pending.
    def connect(self, name: str, timeout: float, /) -> _Pending: ...

class State:
    def __init__(self, nodes: Sequence[_Node], arrays: Sequence[_Array], /) -> None: ...

class Store:
    @staticmethod
    def posix(root: bytes, /) -> Store: ...

class Group:
    @staticmethod
    def alone() -> Group: ...
    @staticmethod
    def over(rank: int, size: int, peers: _Peers, /) -> Group: ...

class Session:
    def __init__(
        self, group: Group, verb: str, typed_path: bytes, resolved_path: bytes, timeout: float, /
    ) -> None: ...
    def start(self) -> None: ...
    def enter(self, phase: str, /) -> None: ...
    def finish(self) -> None: ...
    def abandon(self, cause: str, /) -> str: ...
    def leave(self) -> None: ...

class SaveResult:
    @property
    def warnings(self) -> list[str]: ...
    def dcp_index(self) -> bytes: ...

class Survey:
    @property
    def has_own(self) -> bool: ...
    @property
    def has_stock(self) -> bool: ...

class Checkpoint:
    def __init__(self, store: Store, found: Survey, /) -> None: ...
    def match(
        self,
        session: Session,
        target: State,
        partial: bool,
        cast: bool,
        per_rank: PerRankPolicy,
        lenient: bool,
        /,
    ) -> tuple[list[_ResultNode], list[str]]: ...
    def read(
        self,
        session: Session,
        sources: Sequence[int],
        arrays: Sequence[_Array],
        stager: _Stager,
        memory: int,
        /,
    ) -> list[str]: ...
    def describe(self, array: int, /) -> tuple[str, list[int]]: ...
    def leaves(self) -> list[tuple[str, Kind, int]]: ...

def save(
    session: Session,
    store: Store,
    state: State,
    stager: _Stager,
    memory: int,
    compare_in_full: bool,
    lenient: bool,
    /,
) -> SaveResult: ...
def survey(session: Session, store: Store, /) -> Survey: ...
def dtype_size(name: str, /) -> int: ...
def frame_value(pickle: bytes, /) -> bytes: ...
def unframe_value(item: bytearray, /) -> bytes | None: ...
def choose_shard_writers(states: Sequence[State], /) -> list[list[tuple[int, list[int]]]]: ...
def require_stored_whole(
    name: str, shape: _Dims, chunks: Sequence[tuple[_Dims, _Dims]], /
) -> None: ...
