"""Saving from Python.

`api` has `save` and `async_save`. `operation` hands a tree to the core's Save.
`deferred_copies` guards tensors that await their snapshot. Background saves are tracked in
`_runtime/pending_saves.py`.
"""
