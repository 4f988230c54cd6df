"""Whenever a signal interrupts the start of a background save, nothing hangs and nothing is lost.

Each test has a process of its own, which could not end if a thread were left waiting.
"""

import os
import sys

import pytest

from support.tools import python

SET_UP = """
import collections, sys, shardkeep
from support.interrupts import at_each_moment

root, step = sys.argv[1], 0
manager = shardkeep.Manager(root, keep=1) if sys.argv[2] == "Manager" else None

def start():
    global step
    step += 1
    return manager.save(step, step) if manager else shardkeep.async_save(root, step)

start().result()
outcomes = collections.Counter()
"""

each_front_end = pytest.mark.parametrize("front_end", ["async_save", "Manager"])


def run(code, path, front_end):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return python(SET_UP + code, path, front_end, env=environment)


@each_front_end
def test_a_save_in_a_handler_works_or_is_refused(path, front_end):
    code = """
def handler():
    try:
        shardkeep.save(root + "-emergency", step)
        outcomes["saved"] += 1
    except shardkeep.UsageError as error:
        assert "signal handler" in str(error) or "already in a save" in str(error), error
        outcomes["refused"] += 1

for _ in at_each_moment(lambda: start().result(), handler):
    assert shardkeep.load(root) == step
print(sorted(outcomes))
"""
    assert run(code, path, front_end) == "['refused', 'saved']\n"


@each_front_end
def test_after_ctrl_c_the_save_either_goes_on_or_has_changed_nothing(path, front_end):
    code = """
def ctrl_c():
    raise KeyboardInterrupt

last = step
for raised in at_each_moment(lambda: start().result(), ctrl_c):
    assert raised
    before, last = last, shardkeep.load(root)
    outcomes[{before: "old", step: "new"}[last]] += 1
print(sorted(outcomes), shardkeep.load(root) == step)
"""
    assert run(code, path, front_end) == "['new', 'old'] True\n"
