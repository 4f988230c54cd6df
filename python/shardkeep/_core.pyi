"""The C++ core. Arrays are passed as bare addresses: the caller keeps their memory alive."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias, type_check_only

import numpy as np
from numpy.typing import NDArray

from shardkeep._model_trial import NamedShapes, TrialResult
from shardkeep._storage.client import Client

DEFAULT_MEMORY: int
DEFAULT_TIMEOUT: float
OVERTAKEN_LOADS: int
TOOL_MEMORY: int
MAX_NESTING: int
FINGERPRINT_BLOCK_BYTES: int
LOWEST_RANK: int
GROUPS_NOTE: str
OPTIMIZER_NOTE: str
PLAIN_NOTE: str
PIECE_BYTES: int
STAGING_ALIGNMENT: int
PATHS_DIFFER: str
CRC_KERNEL: str

class Error(Exception):
    # Whether stored files are damaged or missing.
    cause: Cause

class Cause(enum.Enum):
    OTHER = 0
    NOT_FOUND = 1
    ALREADY_EXISTS = 2
    NOT_A_DIRECTORY = 3
    DAMAGED = 4
    TIMED_OUT = 5
    STALE = 6
    UNSUPPORTED = 7
    TRANSIENT = 8
    UNREACHABLE = 9
    UNFINISHED = 10
    NO_CHECKPOINT = 11
    NOT_DOWNLOADED = 12
    STEP_DELETED = 13

class KeyKind(enum.Enum):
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
    REPLACED = 3
    TAKES_ALL = 4
    IF_SAVED = 5
    UNSAVED = 6
    IGNORED = 7

class PerRankPolicy(enum.Enum):
    REFUSE = 0
    SKIP = 1
    ALL = 2

class Decision(enum.Enum):
    SKIP = 0
    SAVE = 1
    SAVE_AND_STOP = 2

class Prefer(enum.Enum):
    NEITHER = 0
    OWN = 1
    STOCK = 2
    SAFETENSORS = 3
    CHECKPOINT = 4

class Target(enum.Enum):
    HUGGING_FACE = 0
    SAFETENSORS = 1
    TORCH = 2
    SHARDKEEP = 3

_Report: TypeAlias = dict[str, Any]
# exclusions, prefix, renames, dtype, the rank whose versions to take
_Choice: TypeAlias = tuple[list[str], str, list[tuple[str, str]], str | None, int | None]
_Dims: TypeAlias = Sequence[int]
# offsets, sizes
_Box: TypeAlias = tuple[_Dims, _Dims]
# text; or kind, text, pickle in hexadecimal
_Key: TypeAlias = str | tuple[KeyKind, str, str]
# parent, key, kind, type, array, fit
_Node: TypeAlias = tuple[int, _Key, Kind, str, int, Fit]
# parent, key, kind, type, stored array, target node, in place, saved node
_ResultNode: TypeAlias = tuple[int, _Key, Kind, str, int, int, bool, int]
# offsets, sizes, address, strides in bytes, size of the pickle if it is opaque
_Shard: TypeAlias = tuple[_Dims, _Dims, int, _Dims, int]
# dtype, shape, shards, staged bytes, device identity, whether it can be staged in slices, and
# whether its device computes its block sums
_AnyArray: TypeAlias = tuple[str, _Dims, Sequence[_Shard], int, str, bool, bool]
# dtype, shape, address: all of a tensor in host memory, in row-major order
_PackedArray: TypeAlias = tuple[str, _Dims, int]
# the same, and the offsets and sizes of the one shard that lies there
_PackedShard: TypeAlias = tuple[str, _Dims, int, _Dims, _Dims]
_Array: TypeAlias = _AnyArray | _PackedArray | _PackedShard
# array, and the shard, offsets and sizes of a slice of it; or shard -1 for all of it
_Portion: TypeAlias = tuple[int, int, _Dims, _Dims]
# shard, piece, the piece's box, the box in common, whether the piece is opaque
_Overlap: TypeAlias = tuple[int, int, _Box, _Box, bool]
# array, shard, box, offset in the snapshot, whether the copy may lag
_Extract: TypeAlias = tuple[int, int, _Box, int, bool]
# places (module, name, node of the state, saved node), the optimizer's own name for it, group
_LiveParameter: TypeAlias = tuple[Sequence[tuple[str, str, int, int]], str, int]
# key, whether that is a position, the optimizer's own name for it, stage, group
_ListedParameter: TypeAlias = tuple[str, bool, str, int, int]
# peer, buffer
_Transfer: TypeAlias = tuple[int, NDArray[np.uint8]]

@type_check_only
class _Stager(Protocol):
    def stage(
        self, wave: list[_Portion], peak_bytes: int, /
    ) -> Sequence[Sequence[tuple[int, _Dims]]]: ...
    def release(self) -> None: ...
    def sum_blocks(self, arrays: list[int], /) -> bytes: ...
    def reserve(self, size: int, /) -> int: ...
    def extract(self, extracts: list[_Extract], /) -> None: ...

@type_check_only
class _Pending(Protocol):
    result: Any
    failure: str | None
    cause: Cause
    def wait(self, seconds: float, /) -> bool: ...
    def give_up(self) -> None: ...

@type_check_only
class _Peers(Protocol):
    def set(self, entries: list[tuple[str, bytes]], /) -> _Pending: ...
    def get(self, keys: list[str], /) -> _Pending: ...
    def erase(self, keys: list[str], /) -> _Pending: ...
    def claim(self, key: str, value: bytes, /) -> _Pending: ...
    # Its result has exchange(send: _Transfer | None, receive: _Transfer | None) and close(),
    # which both return a _Pending.
    def connect(self, name: str, timeout: float, /) -> _Pending: ...

class State:
    def __init__(self, nodes: Sequence[_Node], arrays: Sequence[_Array], /) -> None: ...
    def add_notes(self, notes: Sequence[tuple[int, str]], /) -> None: ...
    # Pairs of nodes: a parameter's moments, and the parameter.
    def add_parameters(self, pairs: Sequence[tuple[int, int]], /) -> None: ...

class MatchOptions:
    ignores_missing: bool
    ignores_unexpected: bool
    cast: bool
    per_rank: PerRankPolicy
    from_rank: int | None
    lenient: bool
    strict: bool
    lists_all: bool

class Store:
    @staticmethod
    def directory(root: bytes, /) -> Store: ...
    @staticmethod
    def remote(url: bytes, client: Client, /) -> Store: ...
    def has(self, session: Session, name: str, /) -> bool: ...
    # Returns the clauses that it breaks.
    def check_contract(self) -> list[str]: ...

class Group:
    @staticmethod
    def alone() -> Group: ...
    @staticmethod
    def over(rank: int, size: int, peers: _Peers, /) -> Group: ...

class Session:
    def __init__(
        self,
        group: Group,
        verb: str,
        typed_path: bytes,
        resolved_path: bytes,
        timeout: float,
        waits_for_progress: bool,
        /,
    ) -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    # Returns the distinct pairs of all ranks, in order.
    def unite(self, pairs: list[tuple[str, str]], /) -> list[tuple[str, str]]: ...
    def route(self, message: bytes, decide: Callable[[list[bytes]], list[bytes]], /) -> bytes: ...
    def start(self) -> None: ...
    def enter(self, phase: str, /) -> None: ...
    def ignore_interrupts(self) -> None: ...
    def warn(self, warnings: list[str], /) -> None: ...
    def take_warnings(self) -> list[str]: ...
    def finish(self) -> Traffic: ...
    # Returns those of the first failure on any rank.
    def abandon(self, message: str, cause: Cause, /) -> tuple[str, Cause]: ...
    def skip(self, circumstance: str, /) -> str: ...
    def leave(self) -> None: ...

class SaveResult:
    def dcp_index(self) -> bytes: ...

# It borrows the state and the stager, until its snapshot is finished or else to its end.
class Save:
    def __init__(
        self,
        session: Session,
        store: Store,
        state: State,
        stager: _Stager,
        memory: int,
        lenient: bool,
        is_deduplicated: bool,
        copies: int,
        storage_meta: tuple[str, bool, str, list[str]] | None,
        /,
    ) -> None: ...
    # Returns the arrays that may not have been copied yet.
    def take_snapshot(self, overlaps: bool, /) -> list[int]: ...
    def finish_snapshot(self) -> None: ...
    def write_and_commit(self) -> SaveResult: ...

class Traffic:
    bytes: int
    slowest_rank: int

class Ranking(enum.Enum):
    DEFAULT = 1
    LOWEST = 2
    HIGHEST = 3

class StepChoice:
    @staticmethod
    def unstated() -> StepChoice: ...
    @staticmethod
    def latest() -> StepChoice: ...
    @staticmethod
    def best() -> StepChoice: ...
    @staticmethod
    def numbered(step: int, /) -> StepChoice: ...

class ManagerOptions:
    def __init__(
        self,
        *,
        typed_root: bytes,
        resolved_root: bytes,
        timeout: float,
        waits_for_progress: bool,
        is_xla: bool = False,
        keep: int = 0,
        keep_every: int = 0,
        keep_best: int = 0,
        ranking: Ranking = ...,
        every: int = 0,
        every_microseconds: int = 0,
        signals: list[int] = ...,
        pending_saves: int = 1,
    ) -> None: ...

class Follower:
    def __init__(self, *, after: int | None, patience: float | None, falls_back: bool) -> None: ...
    # If there was no step: the seconds to sleep before asking again, or None to give up.
    pause: float | None

class SaveOutcome:
    failure: str | None
    traffic: Traffic
    warnings: list[str]

class Restored:
    step: int
    traffic: Traffic

class Step:
    number: int
    state: str
    metric: float | None
    is_pinned: bool
    microseconds: int

class History:
    steps: list[Step]
    def listed(self) -> list[int]: ...
    def latest(self) -> int | None: ...
    def best_first(self) -> list[int]: ...

@type_check_only
class _ManagerHost(Protocol):
    def open_store(self, name: str, /) -> Store: ...
    def is_root_busy(self) -> bool: ...
    def describe(self, error: BaseException, /) -> tuple[str, Cause]: ...

@type_check_only
class _SaveJob(Protocol):
    # Returns the step's metric too.
    def plan(self, session: Session, directory: Store, /) -> tuple[Save, float | None]: ...
    def take_snapshot(self) -> None: ...
    def launch(self, work: Callable[[], None], /) -> None: ...
    def finish_snapshot(self) -> None: ...
    def end(self, outcome: SaveOutcome, /) -> None: ...
    def report(self) -> None: ...
    def take_unseen_failure(self) -> bool: ...

_StepLoader: TypeAlias = Callable[[int, Session, Store], None]

class Manager:
    @staticmethod
    def open(
        session: Session, group: Group, options: ManagerOptions, host: _ManagerHost, /
    ) -> Manager: ...
    def should_save(self, step: int, /) -> bool: ...
    def save(
        self, step: int, job: _SaveJob, *, is_forced: bool, is_in_background: bool
    ) -> SaveOutcome | None: ...
    def wait(self) -> None: ...
    def restore(
        self,
        load: _StepLoader,
        *,
        step: StepChoice,
        falls_back: bool,
        may_be_new: bool,
        timeout: float,
    ) -> Restored | None: ...
    def follow(self, follower: Follower, load: _StepLoader, /) -> Restored | None: ...
    def set_pinned(self, step: int, is_pinned: bool, /) -> None: ...
    def remove(self, step: int, /) -> None: ...
    def set_metric(self, step: int, metric: float | None, /) -> bool: ...
    def refresh(self) -> None: ...
    def history(self, is_fresh: bool) -> History: ...
    def take_warnings(self) -> list[str]: ...
    def watch_signals(self) -> None: ...
    def note_preemption(self) -> None: ...
    @property
    def should_stop(self) -> bool: ...
    def stop_watching(self) -> int: ...

def step_name(step: int, is_xla: bool, /) -> str: ...
def outlive_signals(trainer: int, signals: list[int], /) -> None: ...

class Checkpoint:
    # Without `step`, a run's root is no checkpoint.
    def __init__(
        self, session: Session, store: Store, prefer: Prefer, step: StepChoice | None, /
    ) -> None: ...
    @property
    def path(self) -> bytes: ...
    @property
    def has_rival(self) -> bool: ...
    @property
    def may_have_opaque_pieces(self) -> bool: ...
    def entry_names(self) -> list[str]: ...
    def select(
        self, names: list[str] | None, renames: list[tuple[str, str]], excluded: list[str], /
    ) -> None: ...
    # Returns the result, the groups of its nodes that share memory, and the missing, the unexpected
    # and the skipped keys.
    def match(
        self, session: Session, target: State, options: MatchOptions, /
    ) -> tuple[list[_ResultNode], list[list[int]], list[str], list[str], list[str]]: ...
    def choose_versions(
        self,
        session: Session,
        wanted: Sequence[tuple[int, Sequence[_Box]]],
        from_rank: int | None,
        /,
    ) -> list[int]: ...
    # Returns the bytes that remain unverified.
    def finish_checks(self, session: Session, memory: int, /) -> int: ...
    def find_opaque(
        self, session: Session, wanted: Sequence[tuple[int, Sequence[_Box]]], memory: int, /
    ) -> list[list[_Overlap]]: ...
    def read(
        self,
        session: Session,
        sources: Sequence[int],
        arrays: Sequence[_Array],
        stager: _Stager,
        memory: int,
        /,
    ) -> None: ...
    # Pieces are an array and a number within it.
    def read_items(
        self,
        session: Session,
        pieces: Sequence[tuple[int, int]],
        take: Callable[[int, bytes], None],
        memory: int,
        /,
    ) -> None: ...
    def describe(self, array: int, /) -> tuple[str, list[int]]: ...
    # All that has a name in DCP's index, with its stored array.
    def listed(self) -> list[tuple[str, Kind, int]]: ...
    # The leaves under the names that `open` gives them.
    def leaves_by_name(self) -> list[tuple[str, Kind, int]]: ...
    def present_to_planner(self, session: Session, with_containers: bool, /) -> bytes: ...

    # For optimizers. None of these is collective.
    @property
    def is_stock(self) -> bool: ...
    @property
    def may_have_optimizers(self) -> bool: ...
    # For each node of the state, the saved node that it stands for, or -1.
    def counterparts(
        self, session: Session, target: State, options: MatchOptions, /
    ) -> list[int]: ...
    # A saved node's key, kind, array and note, and whether it is left out.
    def node(self, node: int, /) -> tuple[_Key, Kind, int, str, bool]: ...
    def original_key(self, node: int, /) -> str: ...
    def children(self, node: int, /) -> list[int]: ...
    # Whether this rank saved it, in a world of this size.
    def is_own(self, session: Session, node: int, /) -> bool: ...
    def list_stages(self, session: Session, nodes: list[int], /) -> list[_ResultNode]: ...
    def pair_parameters(
        self,
        session: Session,
        node: int,
        listed: Sequence[_ListedParameter],
        live: Sequence[_LiveParameter],
        /,
    ) -> list[tuple[int, int]]: ...
    def sharded_axes(self, array: int, /) -> list[int]: ...

# The tools behind the command, within one session. Their results are what --json prints.
class Tools:
    def __init__(self, session: Session, memory: int, prefer: Prefer, /) -> None: ...
    # The bytes done, and in all. Any thread may ask.
    @property
    def progress(self) -> tuple[int, int]: ...
    def inspect(
        self, parts: list[Store], pattern: str | None, values: bool, statistics: bool, /
    ) -> _Report: ...
    def list_run(self, root: Store, /) -> _Report: ...
    # The name of the step's directory, or "" if the path is a checkpoint itself.
    def choose_step(self, roots: list[Store], step: StepChoice, /) -> str: ...
    def pin_steps(
        self, roots: list[Store], steps: list[int], is_pinned: bool, all_hosts: bool, /
    ) -> None: ...
    def delete_steps(self, roots: list[Store], steps: list[int], all_hosts: bool, /) -> None: ...
    def verify(self, parts: list[Store], requires_finite: bool, /) -> _Report: ...
    def diff(
        self,
        a: list[Store],
        b: list[Store],
        absolute: float,
        relative: float,
        ignores_dtype: bool,
        prefix_a: str,
        prefix_b: str,
        excluded: list[str],
        /,
    ) -> _Report: ...
    def convert(
        self,
        parts: list[Store],
        destination: tuple[Store, Store, bytes],
        target: Target,
        choice: _Choice,
        max_shard_bytes: int | None,
        companions: Store | None,
        overwrites: bool,
        trial: Callable[[str, NamedShapes], TrialResult],
        /,
    ) -> _Report: ...
    def gc(
        self, parts: list[Store], deletes: bool, least_seconds: float, has_all_hosts: bool, /
    ) -> list[_Report]: ...
    def repair(self, parts: list[Store], backups: list[Store], only_shows: bool, /) -> _Report: ...
    def doctor(
        self,
        store: Store,
        local_path: bytes | None,
        checkpoint_bytes: int | None,
        trial_bytes: int,
        /,
    ) -> list[_Report]: ...

def enclosing_checkpoint(path: bytes, /) -> bytes: ...
def fail_at_exit() -> None: ...
def block_sum_weights() -> bytes: ...

# For each wanted name, the position of the saved one that is the same but for wrappers, or -1.
def pair_names(wanted: list[str], saved: list[str], /) -> list[int]: ...
def dtype_size(name: str, /) -> int: ...
def storage_dtype(class_name: str, /) -> str: ...
def check_pickle(pickle: bytes, /) -> None: ...
def frame_value(pickle: bytes, /) -> bytes: ...

# Returns the pickle, and the offset and size of each storage.
def open_value(item: bytes, /) -> tuple[bytes, dict[str, tuple[int, int]]]: ...
def choose_shard_writers(states: Sequence[State], /) -> list[list[tuple[int, list[int]]]]: ...
def require_stored_whole(
    name: str, shape: _Dims, chunks: Sequence[tuple[_Dims, _Dims]], /
) -> None: ...
