"""Any pytree comes back with the structure of the target."""

import dataclasses
import functools

import flax.core
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.training.train_state import TrainState
from jax_job import ramp

import shardkeep
from shardkeep import MismatchError, UnsupportedError
from support.docs import run_examples


@functools.partial(jax.tree_util.register_dataclass, data_fields=["w", "more"], meta_fields=["act"])
@dataclasses.dataclass(frozen=True)
class Layer:
    w: object
    more: object
    act: object = jnp.tanh


@jax.tree_util.register_pytree_node_class
class Pair:
    def __init__(self, *halves):
        self.halves = halves

    def tree_flatten(self):
        return self.halves, None

    @classmethod
    def tree_unflatten(cls, _, halves):
        return cls(*halves)


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs)])
        self.dropout = nnx.Dropout(0.5, rngs=rngs)


def params(seed):
    return {"w": jnp.asarray(ramp(2, 3, start=seed)), "b": jnp.full(3, seed, jnp.bfloat16)}


def stepped(optimizer, seed):
    return optimizer.update(params(seed), optimizer.init(params(seed)), params(seed))[1]


ADAM = optax.adam(0.1)
TREES = {
    "dataclass": lambda seed: [Layer(params(seed), (Layer(jnp.ones(2) * seed, None), seed))],
    "class without keys": lambda seed: Pair(params(seed), Pair(jnp.ones(2) * seed, "text")),
    "frozen dict": lambda seed: flax.core.freeze({"params": params(seed)}),
    "adamw": functools.partial(stepped, optax.chain(optax.clip(9.0), optax.adamw(0.1))),
    "stateless": functools.partial(stepped, optax.sgd(0.1)),
    "masked": functools.partial(stepped, optax.masked(ADAM, {"w": True, "b": False})),
    "injected": functools.partial(stepped, optax.inject_hyperparams(optax.adam)(0.1)),
    "multi-step": functools.partial(stepped, optax.MultiSteps(ADAM, 2)),
    "train state": lambda seed: TrainState.create(apply_fn=print, params=params(seed), tx=ADAM),
    "nnx state": lambda seed: nnx.state(Net(seed)),
    "nnx module": lambda seed: {"model": Net(seed)},
    "nnx optimizer": lambda seed: nnx.state(nnx.Optimizer(Net(seed), ADAM, wrt=nnx.Param)),
}


def contents(tree):
    def content(leaf):
        if not isinstance(leaf, jax.Array):
            return leaf
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return leaf.dtype, np.asarray(jax.random.key_data(leaf) if is_key else leaf).tolist()

    return jax.tree.structure(tree), list(map(content, jax.tree.leaves(tree)))


def described(tree):
    def describe(leaf):
        return jax.eval_shape(lambda: leaf) if not isinstance(leaf, str) else leaf

    return jax.tree.map(describe, tree)


@pytest.mark.parametrize("as_target", [lambda tree: tree, described], ids=["arrays", "shapes"])
@pytest.mark.parametrize("make", TREES.values(), ids=TREES)
def test_round_trip(path, make, as_target):
    shardkeep.save(path, make(5))
    assert contents(shardkeep.load(path, as_target(make(0)))) == contents(make(5))


def test_leaves_have_the_names_that_jax_gives_them_and_load_with_no_class(path):
    shardkeep.save(path, jax.device_get({"opt": stepped(ADAM, 1), "layer": Layer(ramp(2), 3)}))
    with shardkeep.open(path) as opened:
        assert {"opt.0.count", "opt.0.mu.w", "layer.w"} <= set(opened.keys())
    loaded = shardkeep.load(path)
    assert (loaded["opt"][0].count, loaded["layer"]["more"]) == (1, 3)
    restored = shardkeep.load(path, {"opt": stepped(ADAM, 0)})["opt"]
    assert contents(restored) == contents(stepped(ADAM, 1))


def test_a_dict_of_arrays_is_updated_but_a_description_and_a_record_stay_as_they_are(path):
    shardkeep.save(path, {"params": params(5), "layer": Layer(params(5), 0)})
    state = {"params": params(0), "layer": (layer := Layer(params(0), 0))}
    abstract = described(state)
    assert shardkeep.load(path, state) is state
    assert contents(state) == contents(shardkeep.load(path, abstract))
    assert state["params"]["b"][0] == state["layer"].w["b"][0] == 5
    assert layer.w["b"][0] == 0
    assert all(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(abstract))


@pytest.mark.parametrize(
    ("target", "key", "fact"),
    [
        (lambda: stepped(optax.sgd(0.1, momentum=0.9), 0), "opt.0.trace.b", "lacks"),
        (lambda: stepped(optax.sgd(0.1), 0), "opt.0.count", "no rank asks for"),
        (lambda: ADAM.init({**params(0), "w": jnp.ones(7)}), "opt.0.mu.w", r"\(2, 3\)"),
        (lambda: jnp.ones(2), "opt", "a tuple.*a tensor"),
    ],
)
def test_a_tree_that_does_not_match_is_refused_by_path(path, target, key, fact):
    shardkeep.save(path, {"opt": stepped(ADAM, 1)})
    with pytest.raises(MismatchError, match=fact) as caught:
        shardkeep.load(path, {"opt": target()})
    assert caught.value.key == key


def test_a_weight_that_nnx_shares_stays_shared_but_a_target_used_twice_is_no_tie(path):
    class Tied(nnx.Module):
        def __init__(self, value):
            self.embedding = self.head = nnx.Param(jnp.full(2, value))

    shardkeep.save(path, {"model": Tied(5), "two": [Pair(params(1)), Pair(params(2))]})
    loaded = shardkeep.load(path, {"model": Tied(0), "two": [Pair(params(0))] * 2})
    assert loaded["model"].head is loaded["model"].embedding
    assert loaded["model"].head[0] == 5
    assert contents(loaded["two"]) == contents([Pair(params(1)), Pair(params(2))])


def test_a_dict_that_is_registered_without_keys_is_matched_by_its_own(path):
    class Bag(dict):
        pass

    jax.tree_util.register_pytree_node(
        Bag, lambda bag: (bag.values(), tuple(bag)), lambda *both: Bag(zip(*both, strict=True))
    )
    shardkeep.save(path, Bag(a=jnp.array(1), b=jnp.array(2)))
    assert shardkeep.load(path, Bag(b=jnp.array(0), a=jnp.array(0))) == {"a": 1, "b": 2}


def test_a_named_tuple_of_numbers_is_a_value_as_it_is_without_jax(path):
    with pytest.warns(UserWarning, match="refuse"):
        shardkeep.save(path, {"state": optax.ScaleByScheduleState(3)})
    assert shardkeep.open(path, allow="all")["state"] == optax.ScaleByScheduleState(3)


def test_a_partial_load_keeps_the_targets_other_fields(path):
    shardkeep.save(path, Pair(params(5)))
    loaded = shardkeep.load(path, Pair(params(0), params(1)), partial=True)
    assert contents(loaded) == contents(Pair(params(5), params(1)))


def test_a_pytree_that_contains_itself_is_an_error(path):
    pair = Pair()
    pair.halves = ([pair, jnp.ones(1)],)
    with pytest.raises(UnsupportedError, match="contains itself"):
        shardkeep.save(path, pair)


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_examples("jax.md")["loaded"]["params"]["weight"].sum() == 32


def test_nnx_objects_are_updated_in_place(path):
    def make(seed):
        model = Net(seed)
        optimizer = nnx.Optimizer(model, ADAM, wrt=nnx.Param)
        for _ in range(seed):
            optimizer.update(model, nnx.state(model, nnx.Param))
        return {"model": model, "optimizer": optimizer}

    shardkeep.save(path, saved := make(2))
    state = make(0)
    model, optimizer, kernel = state["model"], state["optimizer"], state["model"].layers[0].kernel
    shardkeep.load(path, state)
    assert state["model"] is model
    assert model.layers[0].kernel is kernel
    assert contents({"model": model, "optimizer": optimizer}) == contents(saved)
