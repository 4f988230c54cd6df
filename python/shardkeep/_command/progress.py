"""The progress bar, which a thread draws on stderr while the core works."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from shardkeep._runtime.progress import new_bar
from shardkeep._tools.toolbox import AskProgress

_SECONDS_BETWEEN_FRAMES = 0.15


@contextmanager
def progress_bar(title: str, ask: AskProgress) -> Iterator[None]:
    """Shows a bar during the body. It appears once there are bytes to count, and is then erased."""
    ended = threading.Event()
    thread = threading.Thread(target=_animate, args=(title, ask, ended), daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _animate(title: str, ask: AskProgress, ended: threading.Event) -> None:
    while not ask()[1]:
        if ended.wait(_SECONDS_BETWEEN_FRAMES):
            return
    with new_bar(title) as bar:
        task = bar.add_task(title)
        while not ended.is_set():
            done, total = ask()
            bar.update(task, completed=min(done, total), total=total, refresh=True)
            ended.wait(_SECONDS_BETWEEN_FRAMES)
