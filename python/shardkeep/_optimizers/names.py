"""The names that a state gives to parameters: those of its modules, and of its own tensors."""

import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

from shardkeep import _core
from shardkeep._core import Kind
from shardkeep._runtime.garbage_collection import collector_paused
from shardkeep._tree import modules
from shardkeep._tree.tree import NONE, Tree


class Place(NamedTuple):
    """Where a state has a parameter. Tied weights are in several places."""

    # The dotted name of its module, or of the container that holds it. The root's is "".
    module: str
    # Its name within that, without the words that wrappers add.
    name: str
    # Its tensor in the tree, or NONE if the module's state dict lacks it.
    node: int


class ParameterNames:
    """Finds where a state has a parameter. The tree's modules are listed once, at construction.

    Attributes:
        by_name: The parameters of all modules, by their names within their module.
    """

    @collector_paused()
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._in_modules: defaultdict[int, list[Place]] = defaultdict(list)
        self.by_name: defaultdict[str, list[Any]] = defaultdict(list)
        children = tree.children_of(tree.modules)
        for number in tree.modules:
            named = list(modules.parameters_by_bare_name(tree.nodes[number].stateful))
            keys = [str(tree.nodes[child].key) for child in children[number]]
            positions = _core.pair_names([name for name, _ in named], keys)
            module = self._name_of(number)
            for (name, tensor), position in zip(named, positions, strict=True):
                node = NONE if position == NONE else children[number][position]
                self._in_modules[id(tensor)].append(Place(module, name, node))
                self.by_name[name].append(tensor)

    def places_of(self, parameter: Any) -> list[Place]:
        """A parameter's places, in the order of the state. Empty if the state lacks it."""
        if parameter is None:
            return []
        return self._in_modules.get(id(parameter)) or [
            Place(self._name_of(self._tree.nodes[n].parent), str(self._tree.nodes[n].key), n)
            for n in self._by_memory.get(modules.memory_of(parameter), ())
        ]

    @functools.cached_property
    def _by_memory(self) -> dict[Hashable, list[int]]:
        """The tree's tensors by their memory. That finds a parameter which is in the state by
        itself, or in a state dict that the caller has taken."""
        nodes = defaultdict(list)
        for number, node in enumerate(self._tree.nodes):
            is_named = (
                node.parent != NONE and self._tree.nodes[node.parent].kind is not Kind.PER_RANK
            )
            if (
                node.kind is Kind.TENSOR
                and is_named
                and (memory := modules.memory_of(node.content))
            ):
                nodes[memory].append(number)
        return nodes

    def _name_of(self, container: int) -> str:
        return self._tree.name(container, root="")


def modules_that_have(parameters: list[Any]) -> Iterator[dict[str, Any]]:
    """Each module of this program that has all these parameters, as all its parameters by name.

    This looks through every object of the process, which takes some tens of milliseconds.
    """
    wanted, kind = set(map(id, parameters)), sys.modules["torch"].nn.Module
    for module in (one for one in gc.get_objects() if issubclass(type(one), kind)):
        try:
            by_name = dict(modules.parameters_by_bare_name(module))
        except RuntimeError:  # it contains itself, or another thread is changing it
            continue
        if wanted.issubset(map(id, by_name.values())):
            yield by_name


def names_outside_the_state(parameters: list[Any], saved_names: Collection[str]) -> dict[int, str]:
    """For an optimizer that is loaded without its model: the names of its parameters, by their ids.

    The names come from the module of this program that has all those parameters, and the most of
    them under saved names. The result is empty if there is none, or if two such modules disagree.
    """
    wanted = set(map(id, parameters))
    best: list[dict[int, str]] = []
    most = 1
    for module in modules_that_have(parameters):
        names: dict[int, str] = {}
        for name, tensor in module.items():
            if id(tensor) in wanted and names.get(id(tensor)) not in saved_names:
                names[id(tensor)] = name
        count = sum(name in saved_names for name in names.values())
        if count >= most:
            best, most = [*best, names] if count == most else [names], count
    return best[0] if best and all(names == best[0] for names in best) else {}
