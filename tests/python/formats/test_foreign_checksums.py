"""Other programs' chunks have one CRC each, which is checked even if ranks read them in parts."""

import pytest
import torch
import torch.distributed.checkpoint as stock

import shardkeep
import shardkeep.dcp
from shardkeep import ConflictError, DamagedError, LoadReport, Sharded
from support.tools import Shard, assert_same, distribute, flip_a_bit, ramp

ROWS, COLUMNS = 510, 1023


def save_with_stock(path, state):
    stock.save(state, checkpoint_id=path)
    return next(path.glob("*.distcp"))


def save_with_torch(path, state):
    torch.save(state, path)
    return path


SAVES = pytest.mark.parametrize("save", [save_with_stock, save_with_torch], ids=["stock", "torch"])


def load_part(path, shape, offsets, sizes):
    part, report = torch.zeros(sizes), LoadReport()
    shardkeep.load(path, {"w": Sharded(shape, [(offsets, part)])}, report=report)
    return part, report.unverified_bytes


@SAVES
@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
@pytest.mark.parametrize("is_native", [True, False], ids=["native", "stand-in"])
def test_ranks_check_a_chunk_together(ranks, path, save, axis, is_native):
    def load(rank):
        state, report = (
            {"w": distribute(torch.zeros(ROWS, COLUMNS), (3,), Shard(axis))},
            LoadReport(),
        )
        if is_native:
            shardkeep.load(path, state, report=report)
        else:
            shardkeep.dcp.load(state, checkpoint_id=path)
        assert_same(state["w"].full_tensor(), ramp(ROWS, COLUMNS))
        return report.unverified_bytes

    file = save(path, {"w": ramp(ROWS, COLUMNS)})
    assert ranks.run(3, load) == [0, 0, 0]
    flip_a_bit(file)
    ranks.fail(3, load, "checksum", kind=DamagedError, key="w")


@SAVES
def test_the_rest_of_a_small_chunk_is_read_to_check_it(path, save):
    flip_a_bit(save(path, {"w": ramp(ROWS, COLUMNS)}))
    with pytest.raises(DamagedError, match="checksum"):
        load_part(path, (ROWS, COLUMNS), (0, 0), (1, COLUMNS))


@SAVES
def test_a_small_part_of_a_large_chunk_is_reported_as_unverified(path, save):
    save(path, {"w": ramp(4096, 1024)})
    part, unverified = load_part(path, (4096, 1024), (0, 0), (256, 1024))
    assert_same(part, ramp(256, 1024))
    assert unverified == part.nbytes
    assert load_part(path, (4096, 1024), (0, 0), (3000, 1024))[1] == 0


def test_a_format_without_checksums_is_all_unverified_and_ours_never_is(path, tmp_path):
    torch.save({"w": ramp(9, 5)}, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    assert load_part(tmp_path / "old.pt", (9, 5), (0, 0), (9, 5))[1] == 9 * 5 * 4
    shardkeep.save(path, {"w": ramp(4096, 1024)})
    assert load_part(path, (4096, 1024), (0, 0), (1, 1))[1] == 0


def test_hosts_whose_files_differ_in_one_element_are_refused(ranks, hosts):
    for number, host in enumerate(hosts[:2]):
        weight = ramp(ROWS, COLUMNS)
        weight[101, 7] += number
        torch.save({"w": weight}, host / "model.pt", _use_new_zipfile_serialization=False)
    ranks.fail(
        2,
        lambda _: shardkeep.load("model.pt"),
        "model.pt",
        "rank",
        kind=ConflictError,
        directories=hosts,
    )
