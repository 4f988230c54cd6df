"""Marks what may change size in a load, because its object's load_state_dict is the one to decide.

Three things may: a module's extra state, a buffer of a module that customizes its loading, and the
tensors and lists of any other Stateful object. A parameter or a sharded tensor never may.
"""

import sys

import numpy as np

from shardkeep import _core
from shardkeep._core import Fit, Kind
from shardkeep._tree import modules
from shardkeep._tree.held import modules_held_by
from shardkeep._tree.tree import NONE, Node, Tree


def mark_resizable(tree: Tree) -> None:
    """Loosens the Fit of such nodes in a native load. No optimizer may be filled in yet."""
    for number in tree.other_statefuls():
        _mark_in_object(tree, number)
    children = tree.children_of(tree.modules)
    for number in tree.modules:
        _mark_in_module(tree, number, children[number])


def _mark_in_module(tree: Tree, number: int, children: list[int]) -> None:
    """Also adds a node for each buffer that is None, which a state dict leaves out."""
    for child in children:
        if _is_extra_state(tree.nodes[child]):
            _mark_extra_state(tree, child)
    buffers = dict(modules.resizable_buffers(tree.nodes[number].stateful))
    if not buffers:
        return
    keys = [str(tree.nodes[child].key) for child in children]
    for name, position in zip(buffers, _core.pair_names(list(buffers), keys), strict=True):
        if position != NONE:
            _mark_tensor(tree.nodes[children[position]])
        elif buffers[name] is None:
            tree.add_child(number, name, None, Fit.IF_SAVED)


def _is_extra_state(node: Node) -> bool:
    return isinstance(node.key, str) and node.key.endswith("_extra_state")


def _mark_extra_state(tree: Tree, top: int) -> None:
    """set_extra_state() takes anything, so all of it may become what was saved."""
    for number in tree.subtree(top):
        node = tree.nodes[number]
        _mark_tensor(node, Fit.REPLACED)
        if (
            node.kind in (Kind.MAPPING, Kind.LIST, Kind.TUPLE)
            and not node.is_plain
            and not node.record
        ):
            node.fit = Fit.REPLACED


def _mark_in_object(tree: Tree, top: int) -> None:
    """Marks an object's tensors and lists, but for the weights of a module whose state it hands on.

    Such weights are known by their memory, which they share with a module that the object holds.
    """
    held = modules_held_by(tree.nodes[top].stateful)
    buffers = {modules.memory_of(t) for m in held for _, t in modules.resizable_buffers(m)}
    fixed = {modules.memory_of(t) for m in held for t in (*m.parameters(), *m.buffers())}
    buffers, fixed = buffers - {None}, fixed - buffers - {None}
    has_weights: set[int] = set()  # containers with a tensor that a module will copy into
    for number in reversed(list(tree.subtree(top))):
        node = tree.nodes[number]
        if node.kind is Kind.TENSOR:
            memory = modules.memory_of(node.content) if held else None
            if memory in buffers or (node.fit is Fit.GROWS and memory not in fixed):
                _mark_tensor(node)
            if memory in fixed:
                has_weights.add(node.parent)
        elif number in has_weights:
            has_weights.add(node.parent)
        elif node.kind in (Kind.LIST, Kind.TUPLE) and node.fit is Fit.GROWS:
            node.fit = Fit.REPLACED
        if _is_extra_state(node):
            _mark_extra_state(tree, number)


def _mark_tensor(node: Node, fit: Fit = Fit.FOLLOWS) -> None:
    """Gives a node this Fit if it is a whole tensor, of no subclass such as Parameter."""
    is_plain = type(node.content) in (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", None))
    if node.kind is Kind.TENSOR and is_plain and not hasattr(node.content, "global_shape"):
        node.fit = fit
