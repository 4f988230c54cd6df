"""One save of a tree, in the foreground or the background."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._adapters import Array, Stager, adapt_tree, state_of
from shardkeep._adapters.numpy import bytes_array
from shardkeep._errors import CheckpointError, UnsupportedError, UsageError, about
from shardkeep._huggingface.find import models_in
from shardkeep._optimizers.positions import note_positions
from shardkeep._optimizers.saving import add_optimizers
from shardkeep._runtime import pending_saves
from shardkeep._runtime.collective import Call, check_choice, failing_together, warn
from shardkeep._runtime.pending_saves import PendingSave
from shardkeep._runtime.reports import SaveReport
from shardkeep._save.deferred_copies import DeferredCopies, has_capturable_optimizer
from shardkeep._tree import allow_list, values
from shardkeep._tree.tree import Dialect, Tree
from shardkeep._xla import hooks as xla_hooks

# torch_xla's own planner looks for a plain container as one pickled value, so a container is also
# stored whole for it, up to this size. A larger one is not worth storing twice.
_LARGEST_WHOLE_CONTAINER = 16 << 20
_SHARDED_CLASSES = (".DTensor", ".ShardedTensor", "shardkeep.Sharded")

# The plans of this process's recent saves, whatever their path or group.
_plans = _core.PlanCache()


@dataclass(frozen=True)
class SaveOptions:
    """The options that a front end chooses. core/save/save_options.h describes them."""

    policy: _core.Policy = field(default_factory=_core.Policy.native)
    is_deduplicated: bool = False
    copies: int = 1
    storage_meta: _core.StorageMeta | None = None
    stability: _core.Stability | None = None

    @classmethod
    def native(cls, compare: str, copies: int) -> "SaveOptions":
        """Checks the arguments of shardkeep's own calls, and returns their options."""
        check_choice("compare", compare, "full", "sample")  # both compare every byte
        check_choice("copies", copies, 1, 2)
        return cls(copies=int(copies))

    def for_core(self, memory: int) -> _core.SaveOptions:
        return _core.SaveOptions(
            memory=memory,
            policy=self.policy,
            is_deduplicated=self.is_deduplicated,
            plans=_plans,
            stability=self.stability,
            copies=self.copies,
            storage_meta=self.storage_meta,
        )


class _LiveState(NamedTuple):
    """The caller's state in all its forms. The core borrows these, and has only bare addresses."""

    tree: Tree
    # By the number of their node, in the order in which the core numbers them.
    arrays: dict[int, Array]
    for_core: _core.State


class SaveOperation:
    """One save, from its plan to its commit.

    The constructor is collective: all ranks compare their replicas, and agree on who writes what.
    Either `run` or `in_background` then does the rest. A Manager instead hands `planned` to the
    core, and calls the three methods for the snapshot itself. An export passes `plan`, which makes
    what takes the place of the core's Save.
    """

    def __init__(
        self,
        call: Call,
        tree: Tree,
        options: SaveOptions,
        plan: Callable[[_core.State, Stager], Any] | None = None,
    ) -> None:
        self.report = call.figures = SaveReport()
        self._call = call
        self._options = options
        self._deferred: DeferredCopies | None = None
        note_positions(tree)
        if tree.dialect is Dialect.NATIVE:
            add_optimizers(call.session, tree)
            for number in tree.modules:
                note_model(tree, number, tree.nodes[number].stateful)
        arrays = _arrays_of(call, tree, options)
        state = state_of(tree, arrays)
        self._live: _LiveState | None = _LiveState(tree, arrays, state)
        self._stager = Stager(list(arrays.values()), for_load=False)
        self.planned: _core.Save = (
            _core.Save(call.session, call.store, state, self._stager, options.for_core(call.memory))
            if plan is None
            else plan(state, self._stager)
        )

    def run(self) -> _core.SaveResult:
        """Writes and commits the checkpoint. Collective."""
        return self.planned.write_and_commit()

    def take_snapshot(self, *, overlap: bool) -> None:
        """Copies what this rank will write. With `overlap`, large tensors are left for later."""
        assert self._live is not None
        tree, arrays, _ = self._live
        overlap = overlap and not has_capturable_optimizer(tree)
        deferred = self.planned.take_snapshot(overlaps=overlap)
        if overlap:
            numbered = list(arrays.items())
            self._deferred = DeferredCopies(tree, dict(numbered[i] for i in deferred))

    def finish_snapshot(self) -> None:
        """Makes the deferred copies, and lets go of the caller's state. Any thread may call it.

        Raises:
            UsageError: If a tensor was changed before its copy, and the policy does not allow it.
        """
        deferred, self._deferred = self._deferred, None
        try:
            self.planned.finish_snapshot()
        finally:
            self._stager.finish_snapshot()
        if deferred is not None:
            self._require_unchanged(deferred)
        self._live = None

    def free_snapshot(self) -> None:
        """Gives the snapshot's memory back for the next save, once this one has ended."""
        self._stager.close()

    def in_background(
        self,
        *,
        overlap: bool = False,
        result_of: Callable[[_core.SaveResult], Any] | None = None,
        errors: Callable[[], AbstractContextManager[None]] = nullcontext,
        staged: Future[None] | None = None,
        after: Future[Any] | None = None,
    ) -> PendingSave[Any]:
        """Takes the snapshot, and leaves the rest of the save to a new thread.

        That thread takes over the session, so this must be the last thing in the `collective` body.

        Args:
            overlap: Return before large tensors are copied.
            result_of: Makes the Future's result, which is otherwise the SaveReport.
            errors: Gives a context for the background work, which may translate its failure.
            staged: Is completed once the state may be changed again.
            after: Must succeed before anything is written.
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
                pending_saves.lower_priority()
                if after is not None:
                    after.result()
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
                future._end(value=None, failure=error)
            else:
                future._end(value=result, failure=None)
            future._report(announce)

        call.session.ignore_interrupts()  # checking for them would take the GIL from training
        call.background, call.early_warnings = future, call.session.take_warnings()
        stall = time.perf_counter() - call.start
        try:
            pending_saves.launch(future, call.location.resolved, work)
        finally:
            future._starter = None
        pending_saves.wait_if_exiting()
        return future

    def _require_unchanged(self, deferred: DeferredCopies) -> None:
        if (key := deferred.first_changed()) is None:
            return
        message = f"'{key}' was changed before its snapshot was taken; wait for the snapshot first"
        if not self._options.policy.allows_change_before_snapshot:
            raise UsageError(message, key=key)
        self._call.warn(message)


def note_model(tree: Tree, number: int, module: Any) -> None:
    """If a module is or holds one transformers model, records that at the node of its state dict.

    `convert` needs the record to publish the model.
    """
    if len(found := models_in(module)) == 1:
        from shardkeep._huggingface.record import note_for_save

        tree.notes[number] = note_for_save(*found[0], tree.nodes[number].content)


def _arrays_of(call: Call, tree: Tree, options: SaveOptions) -> dict[int, Array]:
    """Returns an array for each tensor and each pickled value, by the number of its node."""
    arrays = adapt_tree(tree, for_load=False)
    xla_hooks.prepare_for_save(arrays.values(), ranks=call.session.size)
    refused = tree.refused_in_keys | _add_values(tree, arrays)
    _check_for_pickled_shards(call, tree, refused, options.policy)
    if refused and tree.dialect is Dialect.NATIVE:  # only shardkeep's own load takes allow=
        _warn_of_refused(call, tree, refused)
    return arrays


def _check_for_pickled_shards(
    call: Call, tree: Tree, refused: dict[str, int], policy: _core.Policy
) -> None:
    """Raises or warns, as the policy says, if a sharded tensor lies within a pickled value."""
    for name, node in refused.items():
        if name.endswith(_SHARDED_CLASSES):
            key = tree.name(node)
            message = (
                f"'{key}' is pickled with a {name.rpartition('.')[2]} inside, which then cannot "
                "be loaded on another layout; hold that in a dict or a list, or in an object with "
                "state_dict and load_state_dict methods"
            )
            if not policy.allows_pickled_shards:
                raise UnsupportedError(message, key=key)
            call.warn(message)


def _warn_of_refused(call: Call, tree: Tree, refused: dict[str, int]) -> None:
    """Warns now of the classes that a load will not unpickle unless it is told to."""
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
    """Pickles the tree's values, and adds them to `arrays`.

    Returns the classes that a load refuses by default, each with a node that uses it.
    """
    refused: dict[str, int] = {}
    pickled_below: Counter[int] = Counter()
    # Containers are stored whole only where torch_xla may read them. DCP's own planner takes them
    # for a sign of torch 2.3, and then misreads some states.
    is_for_xla = tree.dialect is Dialect.XLA or (
        tree.dialect is Dialect.NATIVE and xla_hooks.is_in_use()
    )
    others = [number for number in range(len(tree.nodes)) if number not in arrays]
    for number in reversed(others):  # children first, so that each container knows its size
        node = tree.nodes[number]
        if node.kind is _core.Kind.VALUE:
            try:
                item, classes = values.encode(node.content)
            except Exception as error:
                raise about(tree.name(number), error) from error
            arrays[number] = bytes_array(item)
            pickled_below[number] = len(item)
            refused.update(dict.fromkeys(classes, number))
        elif (
            is_for_xla and node.is_also_whole and pickled_below[number] <= _LARGEST_WHOLE_CONTAINER
        ):
            with suppress(CheckpointError):  # the container's class may not pickle
                arrays[number] = bytes_array(values.encode(node.plain_copy)[0])
        pickled_below[node.parent] += pickled_below[number]
    return refused
