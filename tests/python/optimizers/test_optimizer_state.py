"""Every tensor of an optimizer's state comes back with its dtype and its kind, at any depth."""

import pytest
import torch
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer

import shardkeep
from support.moments import layers, moments, take_steps
from support.tools import DTensor, Shard, assert_same, distribute, ramp, whole


def second_order_state(weight):
    """As SOAP, Shampoo and row-wise Adagrad keep it. The weight is square, like its factors."""
    wide = weight.detach().float() + 1 / 3
    return {
        "step": 7,
        "name": "soap",
        "exp_avg": wide,
        "factors": [ramp(6, 6) + 1 / 3, (ramp(6, 6, start=9).double(), [])],
        "nested": {"row sums": wide.sum(1), "copies": [wide * 2], "order": torch.arange(6)},
    }


def described(state):
    if isinstance(state, torch.Tensor):
        placements = state.placements if isinstance(state, DTensor) else "plain"
        return placements, state.dtype, whole(state).tolist()
    if isinstance(state, dict):
        return {key: described(value) for key, value in state.items()}
    return (type(state), [*map(described, state)]) if isinstance(state, (list, tuple)) else state


@pytest.mark.parametrize("size", [2, 3])
def test_factors_and_row_sums_beside_a_sharded_parameter(ranks, path, size):
    def make(size):
        weight = nn.Parameter(distribute(ramp(6, 6).bfloat16(), (size,), Shard(0)))
        return weight, {"weight": weight, "optimizer": torch.optim.Optimizer([weight], {})}

    def save(rank):
        weight, state = make(2)
        state["optimizer"].state[weight] = second_order_state(weight)
        shardkeep.save(path, state)

    def load(rank):
        weight, state = make(size)
        loaded = shardkeep.load(path, state)["optimizer"].state[weight]
        assert described(loaded) == described(second_order_state(weight))

    ranks.run(2, save)
    ranks.run(size, load)


@pytest.mark.parametrize("size", [2, 3])
def test_zero_redundancy_optimizer(ranks, path, size):
    def make(order, lr):
        model = layers(order)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=lr)
        return {"model": model, "optimizer": optimizer}

    def save(rank):
        state = make("abc", lr=0.1)
        take_steps(*state.values())
        shardkeep.save(path, state)

    def load(rank):
        state = shardkeep.load(path, make("cba", lr=0.9))
        take_steps(*state.values(), steps=1)
        return state["model"].state_dict()

    ranks.run(2, save)
    model = layers("abc")
    unbroken = take_steps(model, torch.optim.AdamW(model.parameters(), lr=0.1))
    plain = {"model": (other := layers("abc")), "optimizer": torch.optim.AdamW(other.parameters())}
    assert_same(moments(*shardkeep.load(path, plain).values()), moments(model, unbroken))
    take_steps(model, unbroken, steps=1)
    for weights in ranks.run(size, load):
        assert_same(weights, model.state_dict())


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9),
        lambda parameters: torch.optim.SparseAdam(list(parameters)),
    ],
    ids=["a sparse momentum", "SparseAdam"],
)
def test_training_with_sparse_gradients_resumes(path, make):
    def job(seed):
        torch.manual_seed(seed)
        model = nn.Embedding(9, 3, sparse=True)
        return {"model": model, "optimizer": make(model.parameters())}

    def train(state, rows):
        state["optimizer"].zero_grad()
        state["model"](torch.tensor(rows)).square().sum().backward()
        state["optimizer"].step()
        return state["model"].weight

    train(unbroken := job(0), [1, 4])
    shardkeep.save(path, unbroken)
    assert_same(train(shardkeep.load(path, job(1)), [4, 5]), train(unbroken, [4, 5]))


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
@pytest.mark.parametrize("save", [shardkeep.save, lambda path, state: torch.save(state, path)])
def test_a_sparse_tensor_is_filled_in_place(path, layout, save):
    save(path, {"graph": (saved := ramp(3, 3).to_sparse(layout=layout))})
    assert_same(shardkeep.load(path)["graph"], saved)
    target = torch.eye(3).to_sparse(layout=layout)
    shardkeep.load(path, {"graph": target})
    assert_same(target.to_dense(), ramp(3, 3))
    with pytest.raises(shardkeep.MismatchError, match=r"\(3, 3\).*\(2, 2\)") as caught:
        shardkeep.load(path, {"graph": torch.eye(2).to_sparse(layout=layout)})
    assert caught.value.key == "graph"
