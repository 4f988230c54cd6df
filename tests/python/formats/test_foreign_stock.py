"""Checkpoints that stock DCP wrote load on the same path as our own."""

import dataclasses
import pickle
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch.utils._pytree import tree_map_only

import shardkeep
import shardkeep.dcp as dist_cp
from shardkeep import ConflictError, DamagedError, NotFoundError, UnsupportedError
from support.tools import (
    SENTINEL,
    Shard,
    assert_same,
    bits,
    bytes_read,
    distribute,
    files_in,
    flip_a_bit,
    needs_torch,
    python,
    ramp,
    whole,
)

pytestmark = pytest.mark.every_torch

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
SAMPLES = Path(__file__).parents[1] / "stock_checkpoints"
every_sample = pytest.mark.parametrize(
    "sample",
    [SAMPLES / f"torch-{v}" for v in ("2.4.1", "2.9.1", "2.13.0", "2.14.1")],
    ids=lambda p: p.name,
)


def stock_state():
    return {
        "model": {
            "rows": ramp(7, 4, start=100),
            "columns": ramp(4, 5, start=200),
            "short": ramp(2, 3, start=300),
            "bf16": ramp(8, 3, start=10).bfloat16(),
            "replicated": ramp(3, 4, start=400),
            "block.0.bias": ramp(5, start=500),
        },
        "shapes": {
            "scalar": ramp(start=600),
            "empty": ramp(0, 4),
            "transposed": ramp(3, 4, start=700),
            "channels_last": ramp(2, 3, 2, 2, start=800),
            "slice": ramp(4, start=900),
        },
        "dtypes": {
            "bool": ramp(7) % 3 == 0,
            "int64": ramp(2, 3).long() + 2**40,
            "float16": ramp(4, start=20).half(),
            "float8_e4m3fn": ramp(2, 4, start=1).to(torch.float8_e4m3fn),
            "float8_e5m2": ramp(2, 4, start=1).to(torch.float8_e5m2),
            "complex64": ramp(3, start=30).cfloat(),
        },
        "nested": {
            "layers": [{"w": ramp(2, start=1000)}, {"w": ramp(2, start=1100)}],
            "mixed": [ramp(2, start=1200), 5, "five"],
            "by_number": {"3": ramp(2, start=1300)},  # DCP turned the number into text
            "pair": (ramp(2, start=1400), 2),
            "numbers": [1, 2, 3],
            "empty_list": [],
        },
        "step": 42,
        "lr": 0.125,
        "name": "naïve",
        "done": False,
        "nothing": None,
        "betas": (0.5, 0.75),
        "blob": b"\x00\x01\xff",
    }


def comparable(state):
    return tree_map_only(torch.Tensor, lambda t: (t.dtype, t.shape, bits(whole(t))), state)


@every_sample
def test_the_whole_tree_is_rebuilt(sample):
    assert comparable(shardkeep.load(sample)) == comparable(stock_state())


@every_sample
def test_it_reshards_through_either_api(ranks, sample):
    def work(rank):
        expected = stock_state()
        expected["nested"] |= {"by_number": {3: ramp(2, start=1300)}, "empty_dict": {}}
        for load in (shardkeep.load, lambda path, state: dist_cp.load(state, checkpoint_id=path)):
            state = tree_map_only(
                torch.Tensor, lambda t: torch.ones(t.shape).to(t.dtype), expected
            ) | {"step": 0}
            for name, axis in {"rows": 1, "columns": 0, "short": 1, "bf16": 0}.items():
                state["model"][name] = distribute(state["model"][name], (2,), Shard(axis))
            if load is shardkeep.load:  # stock pickled the tuple, tensor and all
                state["nested"]["pair"] = None
            load(sample, state)
            assert comparable(state) == comparable(expected)

    ranks.run(2, work)


@every_sample
def test_it_needs_no_torch(sample):
    code = """
        import sys, shardkeep
        state = shardkeep.load(sys.argv[1])
        print(state["model"]["bf16"].dtype, state["nested"]["pair"][0].tolist(), state["name"])
        print(shardkeep.open(sys.argv[1])["shapes.transposed"][1:, 2].tolist())
    """
    printed = python(code, sample, without=["torch"])
    assert printed == "bfloat16 [1400.0, 1401.0] naïve\n[706.0, 710.0]\n"


def odd_views():
    large = ramp(700, 900)
    numbers = torch.complex(ramp(3, 2), ramp(3, 2, start=9))
    return {
        "transposed": large.T,
        "permuted": ramp(60, 70, 80).permute(2, 0, 1),
        "conjugate": numbers.conj(),
        "negated": torch._neg_view(ramp(4)),
        "repeated": ramp(6)[2:4].expand(3, 2),
    }


def test_strided_and_conjugate_items_load_in_any_part(path):
    stock.save(odd_views(), checkpoint_id=path)
    assert_same(shardkeep.load(path), odd_views())
    stored = shardkeep.open(path)
    assert (
        stored["transposed"][450:460, 3:699] == odd_views()["transposed"][450:460, 3:699].numpy()
    ).all()
    assert (stored["permuted"][7:50, 30, 1:] == odd_views()["permuted"][7:50, 30, 1:].numpy()).all()
    state = {"transposed": torch.zeros(900, 700).double()}
    shardkeep.load(path, state, partial=True, cast=True)
    assert_same(state["transposed"], odd_views()["transposed"].double())


@needs_torch("2.9")
def test_zstd_items(path):
    from torch.distributed.checkpoint._extension import ZStandard

    state = odd_views() | {"value": ["text"]}
    with pytest.warns(UserWarning, match="stock DCP does this save.*extensions"):
        dist_cp.save(state, stock.FileSystemWriter(path, _extensions=[ZStandard()]))
    loaded = shardkeep.load(path)
    assert loaded.pop("value") == ["text"]
    assert_same(loaded, odd_views())
    assert shardkeep.open(path)["transposed"][5, 1] == 905
    flip_a_bit(path / "__0_0.distcp")
    with pytest.raises(DamagedError, match=r"__0_0\.distcp.*damaged"):
        shardkeep.load(path)


@needs_torch("2.9")
def test_per_rank_indexes_reshard_also_from_private_directories(ranks, hosts):
    def save(rank):
        state = {"w": distribute(ramp(7, 2), (3,), Shard(0)), "seed": rank}
        stock.save(state, checkpoint_id="ckpt", use_collectives=False)

    def load(rank):
        state = {"w": distribute(torch.zeros(7, 2), (dist.get_world_size(),), Shard(1)), "seed": -1}
        dist_cp.load(state, checkpoint_id="ckpt")
        return state["w"].full_tensor().tolist(), state["seed"]

    ranks.run(3, save, hosts)
    assert ranks.run(3, load, hosts) == [(ramp(7, 2).tolist(), rank) for rank in range(3)]
    ranks.fail(2, load, "[6:7, 0:2]", kind=DamagedError, key="w", directories=hosts)


@needs_torch("2.9")
def test_per_rank_indexes_that_are_stale_or_lost(ranks, path):
    def save(step):
        weight = distribute(torch.full((6,), step), (dist.get_world_size(),), Shard(0))
        stock.save({"w": weight, "step": step}, checkpoint_id=path, use_collectives=False)

    ranks.run(3, lambda _: save(100))
    ranks.run(2, lambda _: save(200))
    for loaded in ranks.run(3, lambda _: shardkeep.load(path)):
        assert (loaded["w"].tolist(), loaded["step"]) == ([200] * 6, 200)
    (path / "__1.metadata").unlink()
    with pytest.raises(DamagedError, match=r"no rank can find __1\.metadata"):
        shardkeep.load(path)


def test_a_host_with_a_data_file_of_an_earlier_save_is_noticed(ranks, hosts):
    def save(step):
        stock.save({"w": distribute(torch.full((6,), step), (3,), Shard(0))}, checkpoint_id="ckpt")

    ranks.run(3, lambda _: save(1), hosts)
    ranks.run(3, lambda _: save(2), [hosts[0], hosts[2], hosts[1]])
    ranks.fail(
        3, lambda _: shardkeep.load("ckpt"), "different __", kind=ConflictError, directories=hosts
    )


def test_private_directories_of_stock_load_together(ranks, hosts):
    def work(rank):
        stock.save({"w": distribute(ramp(4, 3), (2,), Shard(0))}, checkpoint_id="ckpt")
        return shardkeep.load("ckpt")["w"].tolist()

    assert ranks.run(2, work, hosts) == [ramp(4, 3).tolist()] * 2
    with pytest.raises(NotFoundError, match=r"no \.metadata"):
        shardkeep.load(hosts[1] / "ckpt")
    with pytest.raises(DamagedError, match=r"no rank can find __1_0\.distcp.*'w'"):
        shardkeep.load(hosts[0] / "ckpt")


@pytest.fixture
def copy(path):
    return shutil.copytree(SAMPLES / "torch-2.4.1", path)


def edit_index(path, edit):
    index = pickle.loads((path / ".metadata").read_bytes())
    edit(index)
    (path / ".metadata").write_bytes(pickle.dumps(index))


class SubclassedPlanner(stock.DefaultLoadPlanner):
    pass


@pytest.mark.parametrize("planner", [None, SubclassedPlanner()])
def test_a_gap_is_named_and_the_rest_still_loads(copy, planner):
    edit_index(copy, lambda index: index.state_dict_metadata["model.rows"].chunks.pop(1))
    state = {
        "model": {name: torch.full_like(t, SENTINEL) for name, t in stock_state()["model"].items()}
    }
    with pytest.raises(DamagedError, match=r"lacks \[3:6, 0:4\]") as caught:
        dist_cp.load(state, checkpoint_id=copy, planner=planner)
    assert caught.value.key == "model.rows"
    assert all((tensor == SENTINEL).all() for tensor in state["model"].values())
    assert shardkeep.load(copy, select="step") == {"step": 42}


def test_an_index_cannot_lead_outside_its_directory(copy):
    def lead_outside(index):
        key, place = next(iter(index.storage_data.items()))
        index.storage_data[key] = dataclasses.replace(place, relative_path="../secret")

    edit_index(copy, lead_outside)
    with pytest.raises(UnsupportedError, match="outside the checkpoint"):
        shardkeep.load(copy)


def test_a_damaged_length_is_not_allocated(copy):
    def lengthen(index):
        key = next(key for key in index.storage_data if key.fqn == "step")
        index.storage_data[key].length = 1 << 50

    edit_index(copy, lengthen)
    with pytest.raises(DamagedError, match="truncated"):
        shardkeep.load(copy, select="step")


def test_an_index_is_never_run(copy, tmp_path):
    class Creating:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    edit_index(copy, lambda index: setattr(index, "storage_meta", Creating()))
    assert shardkeep.load(copy)["step"] == 42
    assert not (tmp_path / "created").exists()


@pytest.mark.parametrize(
    ("name", "change", "kind", "fact"),
    [
        (
            ".metadata",
            lambda data: data[: len(data) // 2],
            DamagedError,
            r"\.metadata: .*truncated",
        ),
        (".metadata", lambda _: b"", DamagedError, r"\.metadata: .*truncated"),
        (".metadata", lambda _: pickle.dumps([1]), UnsupportedError, "not an index"),
        (".metadata", lambda _: LFS_POINTER, DamagedError, "git lfs pull"),
        ("__1_0.distcp", lambda data: data[:-100], DamagedError, r"__1_0\.distcp.*truncated"),
        ("__1_0.distcp", lambda _: LFS_POINTER, DamagedError, "git lfs pull"),
    ],
)
def test_damage_is_named_and_changes_no_tensor(copy, name, change, kind, fact):
    (copy / name).write_bytes(change((copy / name).read_bytes()))
    before = files_in(copy)
    state = tree_map_only(torch.Tensor, torch.zeros_like, stock_state())
    with pytest.raises(kind, match=fact) as caught:
        dist_cp.load(state, checkpoint_id=copy)
    assert caught.value.path == str(copy / name)
    assert not any(tensor.any() for tensor in state["model"].values())
    assert files_in(copy) == before


def test_a_data_file_of_zeros_changes_no_tensor(copy):
    file = copy / "__1_0.distcp"
    file.write_bytes(bytes(file.stat().st_size))
    before = files_in(copy)
    state = tree_map_only(torch.Tensor, torch.zeros_like, stock_state())
    # A value that is no zip proves no damage, as a user's planner may write any bytes.
    with pytest.raises(UnsupportedError, match="is damaged") as caught:
        dist_cp.load(state, checkpoint_id=copy)
    assert caught.value.key == "nested.pair"
    with pytest.raises(DamagedError) as caught:
        dist_cp.load({"model": state["model"]}, checkpoint_id=copy)
    assert caught.value.path == str(file)
    assert not any(tensor.any() for tensor in state["model"].values())
    assert files_in(copy) == before


@pytest.mark.parametrize("size", [1000, 3_000_000])
def test_a_flipped_bit_fails_the_zips_checksum(path, size):
    stock.save({"w": ramp(size)}, checkpoint_id=path)
    flip_a_bit(path / "__0_0.distcp")
    with pytest.raises(DamagedError, match="checksum") as caught:
        shardkeep.load(path)
    assert (caught.value.key, caught.value.path) == ("w", str(path / "__0_0.distcp"))


def test_a_part_is_read_without_the_rest(path):
    stock.save({"w": ramp(4096, 1024), "other": ramp(1 << 22)}, checkpoint_id=path)
    stored = shardkeep.open(path)["w"]
    before = bytes_read()
    assert stored[1000:1256][3, 5] == 1003 * 1024 + 5
    assert bytes_read() - before < 1.2 * (1 << 20)
