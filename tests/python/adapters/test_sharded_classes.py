"""In every class of sharded tensor, a rank may hold no shard, or several."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as stock
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.device_mesh import init_device_mesh

import shardkeep
from support.tools import SENTINEL, DTensor, Shard, assert_same, installed, needs_torch, ramp

pytestmark = pytest.mark.every_torch

SHAPE = (4, 3)
WHOLE = ramp(*SHAPE).double()  # a rank without shards may claim float32

# Each of these takes a rank's rows of a tensor, by their numbers, and shares their memory.


def as_sharded_tensor(rows):
    def place(at):
        return sharded_tensor.ShardMetadata([at, 0], [1, SHAPE[1]], f"rank:{dist.get_rank()}/cpu")

    shards = [sharded_tensor.Shard(row, place(at)) for at, row in rows.items()]
    return sharded_tensor.init_from_local_shards(shards, SHAPE)


def as_dtensor(rows):
    from torch.distributed.tensor._shards_wrapper import LocalShardsWrapper

    local = LocalShardsWrapper(list(rows.values()), [(at, 0) for at in rows])
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    return DTensor.from_local(local, mesh, [Shard(0)], shape=torch.Size(SHAPE), stride=(3, 1))


class BehindDcpsProtocol:
    def __init__(self, rows):
        self.rows = rows

    def size(self):
        return torch.Size(SHAPE)

    def __create_chunk_list__(self):
        sizes = torch.Size([1, SHAPE[1]])
        return [metadata.ChunkStorageMetadata(torch.Size([at, 0]), sizes) for at in self.rows]

    def __create_write_items__(self, name, _):
        properties = metadata.TensorProperties(WHOLE.dtype)
        return [
            planner.WriteItem(
                metadata.MetadataIndex(name, chunk.offsets),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(chunk, properties, self.size()),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index):
        return self.rows[index.offset[0]]


def with_checkpointable_fields(rows):
    tensor = torch.cat([WHOLE[:0], *rows.values()])
    rows.update(zip(rows, tensor.split(1), strict=False))
    tensor.global_shape, tensor.global_offsets = SHAPE, tuple((at, 0) for at in rows)
    tensor.local_offsets = tuple((at, 0) for at in range(len(rows)))
    tensor.local_sizes = ((1, SHAPE[1]),) * len(rows)
    return tensor


def as_shardkeeps(rows):
    pieces = [((at, 0), row) for at, row in rows.items()]
    return shardkeep.Sharded(SHAPE, pieces, dtype=WHOLE.dtype)


@pytest.mark.parametrize("is_native", [True, False], ids=["native", "installed"])
@pytest.mark.parametrize(
    "make",
    [
        as_sharded_tensor,
        pytest.param(as_dtensor, marks=needs_torch("2.9")),
        BehindDcpsProtocol,
        with_checkpointable_fields,
        as_shardkeeps,
    ],
)
def test_rows_move_between_ranks_that_hold_none_or_several(ranks, path, make, is_native):
    def save(rank):
        numbers = [[], [0, 2, 3], [1]][rank]
        state = {"in": [make({at: WHOLE[at : at + 1].clone() for at in numbers})]}
        with installed():
            shardkeep.save(path, state) if is_native else stock.save(state, checkpoint_id=path)

    def load(rank, numbers):
        rows = {at: torch.full_like(WHOLE[:1], SENTINEL) for at in numbers[rank]}
        state = {"in": [make(rows)]}
        with installed():
            shardkeep.load(path, state) if is_native else stock.load(state, checkpoint_id=path)
        assert_same(rows, {at: WHOLE[at : at + 1] for at in numbers[rank]})

    ranks.run(3, save)
    assert_same(shardkeep.load(path), {"in": [WHOLE]})
    ranks.run(3, lambda rank: load(rank, [[1, 3], [], [0, 2]]))
    ranks.run(2, lambda rank: load(rank, [[0, 1, 2, 3], []]))


def test_a_tensor_of_which_no_rank_has_a_shard_is_named(path):
    with pytest.raises(shardkeep.MismatchError, match="no rank holds any shard") as caught:
        shardkeep.save(path, {"w": BehindDcpsProtocol({})})
    assert caught.value.key == "w"
