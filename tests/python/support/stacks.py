"""The sample checkpoints of other stacks, which stacks/README.md describes."""

import tarfile
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).parents[1] / "stacks" / "samples.tar.xz"

with tarfile.open(ARCHIVE) as _archive:
    SAMPLES = [
        name.removesuffix("/expected.npz") for name in _archive.getnames() if name.endswith(".npz")
    ]


def unpack(sample, directory):
    """Returns a copy of one sample's checkpoint, and its right values by dotted name."""
    with tarfile.open(ARCHIVE) as archive:
        members = [one for one in archive if one.name.startswith(f"{sample}/")]
        for member in members:
            file = Path(directory, member.name)
            if member.isfile():
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(archive.extractfile(member).read())
    with np.load(Path(directory, sample, "expected.npz")) as expected:
        return Path(directory, sample, "checkpoint"), dict(expected)


def flatten(tree, prefix=""):
    """The leaves of nested dicts and lists, by dotted name."""
    if not isinstance(tree, (dict, list, tuple)):
        return {prefix.removesuffix("."): tree}
    items = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {
        name: leaf for key, item in items for name, leaf in flatten(item, f"{prefix}{key}.").items()
    }


def as_bits(leaf):
    """A tensor of any framework, or a number, in the form that the right values have."""
    if hasattr(leaf, "full_tensor"):
        leaf = leaf.full_tensor()
    if hasattr(leaf, "detach"):
        import torch

        leaf = leaf.detach()
        return (leaf.view(torch.uint16) if leaf.dtype == torch.bfloat16 else leaf).numpy()
    array = np.asarray(leaf)
    return array.view(np.uint16) if array.dtype.name == "bfloat16" else array


def assert_has(state, expected):
    """Each right value must be in the state, with its dtype, its shape and its bits."""
    flat = flatten(state)
    assert expected
    for name, right in expected.items():
        found = as_bits(flat[name])
        assert (name, found.dtype, found.shape) == (name, right.dtype, right.shape)
        assert found.tobytes() == right.tobytes(), name


def truncate(file, keep=0.5):
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * keep)])
