"""A program that was written for a release keeps working.

The pinned files may gain lines, and a line may gain an optional argument. Nothing else may change.
"""

import numpy as np
from surface import flags_of, members, names_in, pinned

import shardkeep
import shardkeep.dcp
from shardkeep._command.arguments import make_parsers


def python_names(path):
    report = shardkeep.save(path, {"w": np.ones(1)})
    instances = [report, shardkeep.LoadReport(), shardkeep.Sharded((), []), shardkeep.PerRank(0)]
    instances.append(shardkeep.convert(path, f"{path}.pt", to="torch"))
    yield from names_in(shardkeep, shardkeep.__all__, instances)
    yield from members("CheckpointError()", shardkeep.CheckpointError, shardkeep.CheckpointError())
    yield f"shardkeep.__version__ is a {type(shardkeep.__version__).__name__}"
    with shardkeep.open(path) as opened:
        yield from members("open(path)", type(opened), opened)
        yield from members("open(path)[key]", type(opened["w"]), opened["w"])
    stand_ins = [
        "CheckpointError",
        "async_save",
        "load",
        "load_state_dict",
        "save",
        "save_state_dict",
    ]
    yield from names_in(shardkeep.dcp, stand_ins)


def command_flags():
    parser, verbs = make_parsers()
    for verb, one in ({"shardkeep": parser} | verbs).items():
        yield from flags_of(verb, one)


def test_python(path):
    assert list(python_names(path)) == pinned("python_names.txt")


def test_every_kind_of_error_is_a_checkpoint_error():
    kinds = [getattr(shardkeep, name) for name in shardkeep.__all__ if name.endswith("Error")]
    assert [kind for kind in kinds if not issubclass(kind, shardkeep.CheckpointError)] == []


def test_the_command():
    assert list(command_flags()) == pinned("command_flags.txt")
