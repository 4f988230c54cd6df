"""`open` lists a checkpoint, and reads single entries and slices."""

import numpy as np
import pytest

import shardkeep
from shardkeep import ConflictError, DamagedError, MismatchError, Sharded
from support.tools import ramp

WHOLE = np.arange(6 * 5 * 4).reshape(6, 5, 4)


@pytest.fixture
def checkpoint(path):
    halves = Sharded(WHOLE.shape, [((0, 0, 0), WHOLE[:, :2]), ((0, 2, 0), WHOLE[:, 2:])])
    shardkeep.save(path, {"model": {"w": halves, "scale": ramp().bfloat16()}, "steps": [1, 2]})
    return shardkeep.open(path)


def test_listing_reads_only_the_manifest(checkpoint, path):
    for file in path.glob("data.*/*"):
        file.unlink()
    with shardkeep.open(path) as opened:
        assert list(opened.keys()) == ["model.w", "model.scale", "steps"]
        assert "steps" in opened
        assert (opened["model.w"].shape, opened["model.w"].dtype) == ((6, 5, 4), np.int64)
        assert opened["model.scale"].dtype.name == "bfloat16"
        with pytest.raises(DamagedError, match=r"'model\.w'") as raised:
            opened["model.w"][0]
        assert raised.value.key == "model.w"


S = np.s_


@pytest.mark.parametrize(
    "index",
    [
        ...,
        (),
        -1,
        S[1:4, 1:3],
        S[..., 2],
        S[::-2, None, -4::3],
        S[5:2],
        S[4:0:-3],
        (1, 2, 3),
        [0, 2],
    ],
    ids=str,
)
def test_indexing_is_numpys(checkpoint, index):
    np.testing.assert_array_equal(checkpoint["model.w"][index], WHOLE[index], strict=True)


def test_values_scalars_and_mistakes(checkpoint):
    assert checkpoint["steps"] == [1, 2]
    assert checkpoint["model.scale"][()] == 0
    np.testing.assert_array_equal(np.asarray(checkpoint["model.w"]), WHOLE)
    assert checkpoint.get("absent") is None
    with pytest.raises(MismatchError, match=r"'model\.w'") as raised:
        checkpoint["modle.w"]
    assert raised.value.key == "modle.w"
    with pytest.raises(IndexError):
        checkpoint["model.w"][6]


def test_a_reader_that_is_overtaken_says_so(checkpoint, path):
    shardkeep.save(path, {"steps": [3]})
    with pytest.raises(ConflictError):
        checkpoint["steps"]
