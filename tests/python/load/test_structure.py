"""Trees, keys and ties, and matching a state with a checkpoint."""

import collections
import copy
import types

import numpy as np
import pytest
import torch

import shardkeep
from shardkeep import MismatchError
from support.tools import SENTINEL, files_in, ramp

Moments = collections.namedtuple("Moments", "count mean")


def layers(count, start=0):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(count)))
    for number, parameter in enumerate(model.parameters()):
        parameter.data.fill_(start + number)
    return model


def typed(thing):
    """Equal only for equal things of equal types, in equal order."""
    if isinstance(thing, dict):
        return type(thing), [(typed(key), typed(value)) for key, value in thing.items()]
    if isinstance(thing, (list, tuple)):
        return type(thing), [typed(item) for item in thing]
    return type(thing), thing.tolist() if isinstance(thing, (np.ndarray, torch.Tensor)) else thing


@pytest.mark.parametrize("leaf", [int, lambda number: ramp(2, start=number)])
def test_keys_keep_their_types_and_survive_a_second_save(path, leaf):
    keys = [
        1,
        "1",
        (0, 1),
        "a.b",
        "a.b#2",
        "模型/вес",
        "",
        None,
        2.5,
        b"x",
        2**70,
        "\udcff",
        "a\nb",
    ]
    state = {key: leaf(number) for number, key in enumerate(keys)}
    state["a"] = {"b": leaf(100), True: leaf(101), torch.float16: leaf(102)}
    state["counts"] = collections.Counter("hello")
    state["ordered"] = collections.OrderedDict(z=leaf(1), a=leaf(2))

    shardkeep.save(path, state)
    loaded = shardkeep.load(path)
    assert typed(loaded) == typed(state)
    shardkeep.save(path, loaded)
    assert typed(shardkeep.load(path, copy.deepcopy(state))) == typed(state)
    assert len(shardkeep.open(path)) == len(keys) + 3 + 4 + 2


def test_the_saved_structure_replaces_plain_data(path):
    state = {
        "losses": [3.0, 2.0],
        "queue": [ramp(1), ramp(2)],
        "records": [{"step": 1}, {"step": 2}],
        "shrunk": [{"a": 1}],
        "seen": {"new": 1},
        "nothing": {"dict": {}, "list": [], "none": None, "tuple": ()},
        "pair": (np.arange(2), "x"),
    }
    shardkeep.save(path, state)
    seen = {"stale": 0}
    target = dict.fromkeys(state) | {"losses": [], "queue": [], "records": [], "seen": seen}
    target["shrunk"] = [{"a": 0}, {"b": 0}]
    assert shardkeep.load(path, target) is target
    assert typed(target) == typed(state)
    assert seen == {"new": 1}
    assert typed(shardkeep.load(path, {})) == typed(state)


@pytest.mark.parametrize(
    "state", [{}, [], None, 5, np.arange(3), [ramp(2), {"a": 1}], (ramp(1), 2)]
)
def test_anything_can_be_the_root(path, state):
    shardkeep.save(path, state)
    assert typed(shardkeep.load(path)) == typed(state)


def test_container_classes(path):
    by_kind = collections.defaultdict(list, a=[1])
    shardkeep.save(
        path, {"m": Moments(1, ramp(2)), "d": by_kind, "p": types.MappingProxyType({"a": 1})}
    )
    alike = shardkeep.load(path)["m"]
    assert (alike._fields, typed(tuple(alike))) == (Moments._fields, typed((1, ramp(2))))
    assert shardkeep.load(path)["d"]["other"] == []
    for allow in ([Moments], [f"{__name__}.Moments"], "all"):
        assert typed(shardkeep.load(path, allow=allow)["m"]) == typed(Moments(1, ramp(2)))
    target = {"m": Moments(0, torch.zeros(2)), "p": types.MappingProxyType({"a": 0})}
    mean = target["m"].mean
    shardkeep.load(path, target)
    assert typed(target["m"]) == typed(Moments(1, ramp(2)))
    assert target["m"].mean is mean
    assert target["p"] == {"a": 1}


def test_dotted_and_nested_keys_match_each_other(path):
    shardkeep.save(path, {"a.b": ramp(2), "c": {3: ramp(3)}})
    loaded = shardkeep.load(path, {"a": {"b": torch.zeros(2)}, "c.3": torch.zeros(3)})
    assert typed(loaded) == typed({"a": {"b": ramp(2)}, "c.3": ramp(3)})


def test_a_tied_weight_is_stored_once_and_fills_both_names(path):
    def model(tied):
        pair = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False) for _ in range(2)))
        if tied:
            pair[1].weight = pair[0].weight
        return pair

    torch.manual_seed(0)
    source = model(tied=True)
    optimizer = torch.optim.Adam(source.parameters())
    source(ramp(64)).sum().backward()
    optimizer.step()
    shardkeep.save(path, {"model": source, "optimizer": optimizer})

    stored = b"".join(files_in(path).values())
    assert stored.count(source[0].weight.detach().clone().numpy().tobytes()) == 1
    loaded = shardkeep.load(path)["model"]
    assert loaded["0.weight"] is loaded["1.weight"]
    for target in (model(tied=False), model(tied=True)):
        shardkeep.load(path, {"model": target})
        assert all(torch.equal(layer.weight, source[0].weight) for layer in target)


def test_views_of_one_storage_are_not_ties(path):
    square = ramp(2, 2)
    state = {
        "a": square,
        "t": square.T,
        "r0": square[0],
        "r1": square[1],
        "i": square.view(torch.int32),
    }
    state |= {"empty": torch.empty(0), "also_empty": torch.empty(0), "np": square.clone().numpy()}
    shardkeep.save(path, state)
    loaded = shardkeep.load(path)
    assert typed(loaded) == typed(state)
    assert loaded["empty"] is not loaded["also_empty"]


def test_a_tied_target_of_untied_weights_takes_the_last(path):
    shardkeep.save(path, {"a": ramp(2), "b": ramp(2, start=5)})
    tied = torch.zeros(2)
    with pytest.warns(UserWarning, match="'a' is tied"):
        shardkeep.load(path, {"a": tied, "b": tied})
    assert tied.tolist() == [5, 6]


@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: m.state_dict(), lambda m: {"model": m}])
@pytest.mark.parametrize(("count", "key"), [(2, "2.weight"), (4, "3.weight")])
def test_unmatched_layers_are_named_and_no_tensor_changes(path, wrap, count, key):
    shardkeep.save(path, wrap(layers(3)))
    target = layers(count, start=100)
    with pytest.raises(MismatchError) as caught:
        shardkeep.load(path, wrap(target))
    assert caught.value.key.removeprefix("model.") == key
    torch.testing.assert_close(target.state_dict(), layers(count, start=100).state_dict())

    shardkeep.load(path, wrap(target), partial=True)
    assert [layer.bias[0].item() for layer in target] == [1, 3, 5, 107][:count]


def test_a_mismatch_on_one_rank_has_its_key_on_all(ranks, path):
    shardkeep.save(path, {"a": ramp(2), "b": ramp(2)})

    def load(rank):
        shardkeep.load(path, {"a": torch.zeros(2), "b": torch.zeros(2 + rank)})

    ranks.fail(2, load, "(3,)", kind=MismatchError, key="b")


def test_all_mismatches_are_reported_at_once(path):
    shardkeep.save(path, {"m": {"shape": ramp(2, 3), "kind": 1, "extra": ramp(1), "good": ramp(1)}})
    target = {
        "shape": ramp(3, 2),
        "kind": ramp(1),
        "new": ramp(1),
        "good": torch.full((1,), SENTINEL),
    }
    with pytest.raises(MismatchError) as caught:
        shardkeep.load(path, {"m": target})
    assert caught.value.key == "m.shape"
    for phrase in ("'m.shape'", "(2, 3)", "(3, 2)", "'m.kind'", "'m.new'", "'m.extra'"):
        assert phrase in str(caught.value)
    assert target["good"].item() == SENTINEL


def test_top_level_subtrees_may_be_left_out_but_not_misspelt(path):
    shardkeep.save(path, {"model": layers(1), "ema": layers(1), "step": 7, "rng": ramp(2)})
    assert shardkeep.load(path, {"step": 0}) == {"step": 7}
    for placeholder in (0, None, {}, []):
        with pytest.raises(MismatchError) as caught:
            shardkeep.load(path, {"emma": placeholder})
        assert caught.value.key == "emma"


def test_a_root_list_must_match_in_length(path):
    shardkeep.save(path, [{"w": ramp(1)}] * 3)
    with pytest.raises(MismatchError) as caught:
        shardkeep.load(path, [{"w": ramp(1)}] * 2)
    assert caught.value.key == "2.w"


def test_stateful_objects_resume_training_exactly(path):
    def training():
        model = layers(2)
        optimizer = torch.optim.AdamW(model.parameters())
        return {
            "model": model,
            "deep": [(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))],
        }

    def step(state):
        ((optimizer, scheduler),) = state["deep"]
        optimizer.zero_grad()
        state["model"](ramp(2)).square().sum().backward()
        optimizer.step()
        scheduler.step()
        return copy.deepcopy(state["model"].state_dict())

    unbroken = training()
    for _ in range(3):
        step(unbroken)
    shardkeep.save(path, unbroken)
    resumed = shardkeep.load(path, training())
    for _ in range(2):
        torch.testing.assert_close(step(resumed), step(unbroken), rtol=0, atol=0)


def test_live_and_shared_containers_are_not_written_through(path):
    class Counts:
        def __init__(self, **counts):
            self.counts = counts

        def state_dict(self):
            return {"counts": self.counts}

        def load_state_dict(self, state):
            self.counts.clear()
            self.counts.update(state["counts"])

    shardkeep.save(path, {"counts": Counts(a=5), "train": {"k": 1}, "eval": {"k": 2}})
    shared = {}
    loaded = shardkeep.load(path, {"counts": Counts(), "train": shared, "eval": shared})
    assert (loaded["counts"].counts, loaded["train"], loaded["eval"]) == (
        {"a": 5},
        {"k": 1},
        {"k": 2},
    )


@pytest.mark.parametrize("partial", [False, True])
def test_a_load_that_matches_nothing_lists_the_saved_keys(path, partial):
    model = layers(1)
    shardkeep.save(path, {"model": model, "step": 1})
    for target in (model, {"modle": model}):
        with pytest.raises(MismatchError, match="'model', 'step'"):
            shardkeep.load(path, target, partial=partial)


def test_a_module_within_a_wrapper_is_checked_before_it_changes(path):
    class Wrapper:
        def __init__(self, model):
            self.model = model

        def state_dict(self):
            return {"model": self.model.state_dict()}

        def load_state_dict(self, state):
            self.model.load_state_dict(state["model"])

    saved, shorter = Wrapper(layers(2)), Wrapper(layers(1, start=100))
    before = shorter.model[0].weight.clone()
    shardkeep.save(path, {"app": saved})
    with pytest.raises(MismatchError) as caught:
        shardkeep.load(path, {"app": shorter})
    assert caught.value.key == "app.model.1.weight"
    assert torch.equal(shorter.model[0].weight, before)
    shardkeep.load(path, {"app": shorter}, partial=True)
    assert torch.equal(shorter.model[0].weight, saved.model[0].weight)


class Replay:
    def __init__(self, rows, best):
        self.state = {"rows": ramp(rows, 2), "best": best}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_an_objects_placeholders_take_what_was_saved(path):
    shardkeep.save(path, [Replay(3, None)])
    (replay,) = shardkeep.load(path, [Replay(0, ramp(1))])
    assert (replay.state["rows"].tolist(), replay.state["best"]) == (ramp(3, 2).tolist(), None)
    (replay,) = shardkeep.load(path, [Replay(2, None)])
    assert replay.state["rows"].tolist() == ramp(3, 2).tolist()
