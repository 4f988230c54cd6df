"""The adapter for torch tensors. Only a program that uses torch imports it.

arrays.py is the entry point. It finds a tensor's shards with layouts.py, stages those on a device
with device.py, and leaves tensor subclasses to subclass.py.
"""
