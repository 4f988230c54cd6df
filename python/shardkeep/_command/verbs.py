"""Each verb hands its arguments to the core, and returns the report that --json prints."""

import datetime
import os
import posixpath
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from shardkeep._command.screen import Screen
from shardkeep._errors import CheckpointError, explain
from shardkeep._runtime.collective import LONGEST_TIMEOUT
from shardkeep._runtime.paths import locate
from shardkeep._tools.convert import Request
from shardkeep._tools.toolbox import Toolbox, locate_checkpoint

Report: TypeAlias = dict[str, Any]
_WORDS = {"true": True, "false": False}
_DOCTORS_PATIENCE = 300.0


def _toolbox(options: Namespace, screen: Screen, timeout: float = LONGEST_TIMEOUT) -> Toolbox:
    storage = {name: _WORDS.get(value.lower(), value) for name, value in options.storage_option}
    return Toolbox(
        options.memory,
        timeout if options.timeout is None else options.timeout,
        options.prefer,
        storage or None,
        lambda progress: screen.progress(options.verb, progress),
    )


def _shown(path: str) -> str:
    """Without any secret in a URL."""
    return os.fsdecode(locate_checkpoint(path).typed)


def inspect(options: Namespace, screen: Screen) -> Report:
    box = _toolbox(options, screen)
    with box.working("inspect", options.path) as tools:
        path = _shown(options.path)
        wants_keys = options.key is not None or options.values or options.stats
        if not wants_keys and options.step is None:
            run = tools.list_run(*box.parts([options.path]))
            if run["steps"]:
                return {"path": path} | run
        parts = box.checkpoint(tools, [options.path], options.step)
        path = posixpath.join(path, box.chosen_step) if box.chosen_step else path
        return {"path": path} | tools.inspect(parts, options.key, options.values, options.stats)


def verify(options: Namespace, screen: Screen) -> Report:
    box = _toolbox(options, screen)
    with box.working("verify", options.paths[0]) as tools:
        parts = box.checkpoint(tools, options.paths, options.step)
        return {"directory": box.chosen_step or None} | tools.verify(parts, options.finite)


def diff(options: Namespace, screen: Screen) -> Report:
    box = _toolbox(options, screen)
    with box.working("compare with", options.b) as tools:
        sides = box.checkpoint(tools, [options.a]), box.checkpoint(tools, [options.b])
        tolerance = options.atol, options.rtol
        return tools.diff(
            *sides,
            *tolerance,
            options.ignore_dtype,
            options.prefix_a,
            options.prefix_b,
            options.exclude,
        )


def convert(options: Namespace, screen: Screen) -> Report:
    request = Request(
        options.to,
        options.prefix,
        dict(options.rename),
        options.exclude,
        options.dtype,
        options.max_shard_size,
        options.config_from,
        options.force,
        options.from_rank,
        options.step,
    )
    return request.run(_toolbox(options, screen), options.sources, options.destination)


def delete(options: Namespace, screen: Screen) -> Report:
    box = _toolbox(options, screen)
    with box.working("delete from", options.paths[0], locate) as tools:
        tools.delete_steps(box.parts(options.paths), options.steps, options.all_hosts)
    return {"deleted": sorted(set(options.steps))}


def pin(options: Namespace, screen: Screen) -> Report:
    box, is_pinned = _toolbox(options, screen), options.verb == "pin"
    with box.working(f"{options.verb} a step in", options.paths[0], locate) as tools:
        tools.pin_steps(
            box.parts(options.paths), options.steps, is_pinned, is_pinned or options.all_hosts
        )
    return {"pinned" if is_pinned else "unpinned": sorted(set(options.steps))}


def gc(options: Namespace, screen: Screen) -> Report:
    box = _toolbox(options, screen)
    with box.working("clean up", options.paths[0]) as tools:
        leftovers = tools.gc(
            box.parts(options.paths), options.delete, options.older_than, options.all_hosts
        )
    return {"deleted": options.delete, "leftovers": leftovers}


def repair(options: Namespace, screen: Screen) -> Report:
    box = _toolbox(options, screen)
    with box.working("repair", options.paths[0]) as tools:
        done = tools.repair(box.parts(options.paths), box.parts(options.backups), options.dry_run)
    return {"dry_run": options.dry_run} | done


def doctor(options: Namespace, screen: Screen) -> Report:
    box = _toolbox(options, screen, _DOCTORS_PATIENCE)
    with (
        _launched_ranks(box.timeout) as ranks,
        box.working("examine", options.path, locate, None) as tools,
    ):
        place = locate(options.path)
        local_path = None if place.url else place.resolved
        findings = tools.doctor(box.store(place), local_path, options.size, options.trial_size)
    is_fit = all(finding["level"] != "problem" for finding in findings)
    return {"ok": is_fit, "path": os.fspath(place), "ranks": ranks, "findings": findings}


@contextmanager
def _launched_ranks(timeout: float) -> Iterator[int]:
    """Joins the other ranks, if torchrun or its like has started some."""
    if os.environ.get("WORLD_SIZE", "1") == "1" or "MASTER_ADDR" not in os.environ:
        yield 1
        return
    try:
        import torch.distributed as dist

        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=timeout))
    except Exception as error:
        raise CheckpointError(
            f"cannot meet the other ranks ({explain(error).splitlines()[0]}); check MASTER_ADDR "
            "and GLOO_SOCKET_IFNAME, or unset WORLD_SIZE to examine this host alone"
        ) from error
    try:
        yield dist.get_world_size()
    finally:
        dist.destroy_process_group()


VERBS: dict[str, Callable[[Namespace, Screen], Report]] = {
    verb.__name__: verb
    for verb in (inspect, verify, diff, convert, delete, pin, gc, repair, doctor)
} | {"unpin": pin}
