"""Ways to hold a background save back, for as long as a test needs."""

import contextlib
import os
import sys
import threading

import fsspec
from fsspec.implementations.local import LocalFileSystem


@contextlib.contextmanager
def held_back():
    """Threads that start within the block do not run before it ends, as on a busy machine.

    Daemon threads do run. A save's own thread cannot be one, since the exit has to wait for it.
    """
    go, process = threading.Event(), os.getpid()

    def wait_first(*_):
        sys.setprofile(None)
        if not threading.current_thread().daemon and os.getpid() == process:
            assert go.wait(60)

    threading.setprofile(wait_first)
    try:
        yield
    finally:
        go.set()
        threading.setprofile(None)


@contextlib.contextmanager
def stalled_storage(path):
    """Gives a URL for `path`, at which a save cannot open its directory before the block ends."""
    go = threading.Event()

    class Stalled(LocalFileSystem):
        @classmethod
        def _strip_protocol(cls, url):
            return url.removeprefix("stalled://")

        def makedirs(self, *arguments, **options):
            assert go.wait(60)
            super().makedirs(*arguments, **options)

    fsspec.register_implementation("stalled", Stalled, clobber=True)
    try:
        yield f"stalled://{path}"
    finally:
        go.set()
