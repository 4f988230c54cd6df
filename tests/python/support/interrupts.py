"""Interrupts a call at each moment in turn, as a signal does at a moment of its own choice."""

import itertools
import os
import sys

import shardkeep

# The code that starts a background save, or waits for one.
_WATCHED = tuple(
    os.path.join(os.path.dirname(shardkeep.__file__), name)
    for name in ("_manager", "_save", "_runtime/collective.py", "_runtime/pending_saves.py")
)


def at_each_moment(call, handler):
    """Runs `call` again and again, with `handler` one moment later each time. Yields after each.

    The moments are those at which Python may run a signal's handler: as a function is entered, and
    as one returns. What is yielded is the KeyboardInterrupt that `call` has raised, if any.
    """
    for chosen in itertools.count():
        moments = itertools.count()

        def watch(frame, event, _, chosen=chosen, moments=moments):
            is_moment = event != "c_call" and frame.f_code.co_filename.startswith(_WATCHED)
            if is_moment and next(moments) == chosen:
                sys.setprofile(None)
                handler()

        raised = None
        sys.setprofile(watch)
        try:
            call()
        except KeyboardInterrupt as error:
            raised = error.with_traceback(None)
        finally:
            sys.setprofile(None)
        if next(moments) <= chosen:
            return
        yield raised
