"""One save of a tree, in the foreground or the background."""

import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from shardkeep import _core
from shardkeep._adapters import Array, Stager, adapt_tree, state_of
from shardkeep._adapters.numpy import bytes_array
from shardkeep._errors import CheckpointError, about
from shardkeep._optimizers.positions import note_positions
from shardkeep._optimizers.saving import add_optimizers
from shardkeep._runtime.collective import Call, check_choice, failing_together, warn
from shardkeep._runtime.reports import SaveReport
from shardkeep._save import pending
from shardkeep._save.deferred_copies import DeferredCopies, has_capturable_optimizer
from shardkeep._save.pending import PendingSave
from shardkeep._tree import allow_list, values
from shardkeep._tree.tree import Dialect, Tree

# Of a plain container, for torch_xla's own planner. It is not worth doubling a large one for that.
_LARGEST_SECOND_COPY = 16 << 20
_SHARDED_CLASSES = (".DTensor", ".ShardedTensor", "shardkeep.Sharded")


@dataclass(frozen=True)
class SaveOptions:
    policy: _core.Policy = field(default_factory=_core.Policy.native)
    is_deduplicated: bool = False
    copies: int = 1
    # For .metadata: the checkpoint's id, whether that is a Path, the save's id, and its modules.
    storage_meta: tuple[str, bool, str, list[str]] | None = None

    @classmethod
    def native(cls, compare: str, copies: int) -> "SaveOptions":
        check_choice("compare", compare, "full", "sample")  # both compare every byte
        check_choice("copies", copies, 1, 2)
        return cls(copies=int(copies))


class SaveOperation:
    """One save, from its plan to its commit.

    The constructor is collective: all ranks compare their replicas, and agree on who writes what.
    """

    def __init__(self, call: Call, tree: Tree, options: SaveOptions) -> None:
        self.report = call.figures = SaveReport()
        self._call = call
        self._options = options
        self._lagging: DeferredCopies | None = None
        note_positions(tree)
        if tree.rules is Dialect.NATIVE:
            add_optimizers(call.session, tree)
        arrays = _arrays_of(call, tree, options)
        self._held: tuple[Tree, dict[int, Array], _core.State] | None
        self._held = tree, arrays, (state := state_of(tree, arrays))
        self._stager = Stager(list(arrays.values()), for_load=False)
        self.planned = _core.Save(
            call.session,
            call.store,
            state,
            self._stager,
            call.memory,
            options.policy,
            options.is_deduplicated,
            options.copies,
            options.storage_meta,
        )

    def run(self) -> _core.SaveResult:
        return self.planned.write_and_commit()

    def take_snapshot(self, *, overlap: bool) -> None:
        """Copies what this rank will write. With `overlap`, large tensors are left for later."""
        assert self._held is not None
        overlap = overlap and not has_capturable_optimizer(self._held[0])
        late = self.planned.take_snapshot(overlap)
        self._lagging = DeferredCopies(*self._held[:2], late) if overlap else None

    def finish_snapshot(self) -> None:
        """On any thread. Copies the rest, and lets go of the state."""
        lagging, self._lagging = self._lagging, None
        try:
            self.planned.finish_snapshot()
        finally:
            self._stager.finish_snapshot()
        if lagging is not None:
            self._require_unchanged(lagging)
        self._held = None

    def free_snapshot(self) -> None:
        self._stager.close()

    def in_background(
        self,
        *,
        overlap: bool = False,
        result_of: Callable[[_core.SaveResult], Any] | None = None,
        errors: Callable[[], AbstractContextManager[None]] = nullcontext,
        staged: Future[None] | None = None,
    ) -> PendingSave[Any]:
        """Takes the snapshot. It must be the last thing in the call, which it takes over.

        `staged` is set once the state may be changed again.
        """
        call, future = self._call, PendingSave[Any]()
        self.take_snapshot(overlap=overlap)

        def save() -> Any:
            with errors(), failing_together(call.session):
                try:
                    self.finish_snapshot()
                finally:
                    future._snapshot.set()
                    if staged is not None:
                        staged.set_result(None)
                pending.lower_priority()
                saved = self.run()
                call.record(call.session.finish(), stall + future._waited)
            return self.report if result_of is None else result_of(saved)

        def announce() -> None:
            call.log()
            for message in call.session.take_warnings():
                warn(message)

        def work() -> None:
            try:
                try:
                    result = save()
                finally:
                    self.free_snapshot()
            except BaseException as error:
                future._end(None, error)
            else:
                future._end(result, None)
            future._report(announce)

        call.session.ignore_interrupts()  # to check for them takes the GIL
        warnings = call.session.take_warnings()
        stall = time.perf_counter() - call.start
        pending.launch(future, call.location.resolved, work)
        call.handed_over_with = warnings
        pending.wait_if_exiting()
        return future

    def _require_unchanged(self, lagging: DeferredCopies) -> None:
        if (name := lagging.first_changed()) is None:
            return
        finding = f"'{name}' was changed before its snapshot was taken; wait for the snapshot first"
        if not self._options.policy.allows_change_before_snapshot:
            raise CheckpointError(finding)
        self._call.warn(finding)


def _arrays_of(call: Call, tree: Tree, options: SaveOptions) -> dict[int, Array]:
    arrays = adapt_tree(tree, for_load=False)
    if "torch_xla" in sys.modules:
        from shardkeep._xla import arrays as xla

        xla.hash_on_host_unless_all_take_part(arrays.values(), call.session.size)
    refused = tree.refused_in_keys | _add_values(tree, arrays)
    for name, node in refused.items():
        if name.endswith(_SHARDED_CLASSES):
            finding = (
                f"'{tree.name(node)}' is pickled with a {name.rpartition('.')[2]} inside, which "
                "then cannot be loaded on another layout; hold that in a dict or a list, or in an "
                "object with state_dict and load_state_dict methods"
            )
            if not options.policy.allows_pickled_shards:
                raise CheckpointError(finding)
            call.warn(finding)

    if refused and tree.rules is Dialect.NATIVE:  # only our own load takes allow=
        _warn_of_refused(call, tree, refused)
    return arrays


def _warn_of_refused(call: Call, tree: Tree, refused: dict[str, int]) -> None:
    safe = allow_list.torch_safe_globals()
    listed = ", ".join(
        f"{name} (in '{tree.name(node)}')" for name, node in refused.items() if name not in safe
    )
    if listed:
        call.warn(
            f"a load will refuse {listed} unless its state holds an object of that class, or it "
            "is given in allow="
        )


def _add_values(tree: Tree, arrays: dict[int, Array]) -> dict[str, int]:
    """Returns the classes that a load refuses by default, each with a node that uses it."""
    refused: dict[str, int] = {}
    pickled_below: Counter[int] = Counter()
    # DCP's own planner takes second copies for a sign of torch 2.3, and then misreads some states.
    is_for_xla = tree.rules is Dialect.XLA or (
        tree.rules is Dialect.NATIVE and "torch_xla" in sys.modules
    )
    others = [number for number in range(len(tree.nodes)) if number not in arrays]
    for number in reversed(others):
        node = tree.nodes[number]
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
