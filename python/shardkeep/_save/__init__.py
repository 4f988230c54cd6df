"""Saving from Python.

`api` has `save` and `async_save`. `operation` hands a tree to the core's Save, `pending` tracks the
saves that go on in the background, and `deferred_copies` guards tensors that await their snapshot.
"""
