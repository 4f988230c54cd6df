"""The shardkeep command. The core does the work; this reads arguments and presents results."""

import json
import math
import os
import signal
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from shardkeep._command import views
from shardkeep._command.arguments import parse, secrets_in
from shardkeep._command.screen import Screen, open_screen
from shardkeep._command.verbs import VERBS, Report
from shardkeep._errors import CheckpointError

FINE, FINDING, FAILURE = 0, 1, 2


def main(arguments: Sequence[str] | None = None) -> int:
    screen = open_screen()
    # A scheduler's SIGTERM, like Ctrl-C, should leave no scratch file behind.
    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        try:
            return _run(arguments, screen)
        finally:
            sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        screen.complain("interrupted")
        return 128 + (signal.SIGTERM if isinstance(interrupt, _Terminated) else signal.SIGINT)
    except OSError as error:
        # Or Python would complain once more, as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        screen.complain(f"cannot write the output: {error}")
        return FAILURE
    finally:
        signal.signal(signal.SIGTERM, previous)


def _run(arguments: Sequence[str] | None, screen: Screen) -> int:
    options = parse(arguments)
    try:
        report = VERBS[options.verb](options, screen)
    except CheckpointError as error:
        message = secrets_in(arguments).hide(_in_flags(str(error)))
        screen.complain(message)
        if options.json:
            print(json.dumps({"ok": False, "error": message}))
        return FAILURE
    if report.get("ranks", 1) == 1 or options.verb != "doctor" or os.environ.get("RANK") == "0":
        _present(options, report, screen)
    return FINE if report.get("ok", True) else FINDING


def _present(options: Namespace, report: Report, screen: Screen) -> None:
    if options.json:
        print(json.dumps(_finite({"ok": True} | report), indent=2))
    else:
        getattr(views, f"show_{options.verb}")(report, screen)


def _in_flags(message: str) -> str:
    """Messages that the library shares name its keyword arguments."""
    for keyword, flag in (
        ('prefer="shardkeep"', "--prefer shardkeep"),
        ('prefer="stock"', "--prefer stock"),
        ('storage_options={"anonymous": True}', "--storage-option anonymous=true"),
        ("storage_options=", "--storage-option"),
        ("timeout=", "--timeout"),
        ("step=", "--step"),
        ("select=", "--exclude"),
        (" (in Python, force=True)", ""),
        (" (in Python, prefix=)", ""),
    ):
        message = message.replace(keyword, flag)
    return message


def _finite(thing: Any) -> Any:
    """JSON has no number for infinity, so that becomes text."""
    if isinstance(thing, dict):
        return {key: _finite(value) for key, value in thing.items()}
    if isinstance(thing, list):
        return [_finite(item) for item in thing]
    return str(thing) if isinstance(thing, float) and not math.isfinite(thing) else thing


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: object) -> None:
    raise _Terminated
