"""Moments follow the name of their parameter, or the load fails. They never go to another."""

import pytest
import torch
import torch.distributed.checkpoint as stock
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.optim import AdamW

import shardkeep
from shardkeep import LoadReport, MismatchError, UsageError
from support.command import report
from support.moments import layers, learning_rates, moments, take_steps
from support.tools import assert_same, needs_torch, ramp

pytestmark = pytest.mark.every_torch


def save_natively(path, model, optimizer):
    shardkeep.save(path, {"model": model, "optimizer": optimizer})


def save_with_stock(path, model, optimizer):
    model_state, optimizer_state = get_state_dict(model, optimizer)
    stock.save({"model": model_state, "optimizer": optimizer_state}, checkpoint_id=path)


def save_by_position(path, model, optimizer):
    """As the first release did, and as torch.save does."""
    shardkeep.save(path, {"model": model, "optimizer": optimizer.state_dict()})


BY_NAME = pytest.mark.parametrize("save", [save_natively, save_with_stock])


def trained(path, save=save_natively, make=lambda model: AdamW(model.parameters(), lr=0.5)):
    model = layers("abc")
    optimizer = take_steps(model, make(model))
    save(path, model, optimizer)
    return moments(model, optimizer)


def resume(path, model, optimizer, **options):
    shardkeep.load(path, {"model": model, "optimizer": optimizer}, **options)
    return moments(model, optimizer)


def by_kind(model, weights=0.5, biases=0.5):
    return AdamW(
        [
            {"params": [layer.bias for layer in model.values()], "lr": biases},
            {"params": [layer.weight for layer in model.values()], "lr": weights},
        ]
    )


@BY_NAME
@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("order", "make"),
    [
        ("cab", lambda model: AdamW(model.parameters())),
        ("abc", lambda model: AdamW([*model.parameters()][::-1])),
        ("bca", lambda model: by_kind(model, 0.1, 0.2)),
    ],
    ids=["layers reordered", "parameters reversed", "other groups"],
)
def test_another_order_or_other_groups(path, save, order, make, steps):
    saved, model = trained(path, save), layers(order, seed=1)
    optimizer = take_steps(model, make(model), steps)
    assert_same(resume(path, model, optimizer), saved)
    assert set(learning_rates(model, optimizer).values()) == {0.5}


@BY_NAME
def test_options_follow_their_parameters_and_are_never_merged(path, save):
    saved, model = trained(path, save, lambda model: by_kind(model, 0.25, 0.75)), layers("abc")
    optimizer = AdamW([{"params": [parameter]} for parameter in model.parameters()])
    resume(path, model, optimizer)
    assert list(learning_rates(model, optimizer).values()) == [0.25, 0.75] * 3

    optimizer = AdamW(model.parameters(), lr=0.125)
    with pytest.raises(MismatchError, match=r'lr.*exclude="optimizer\.param_groups"') as caught:
        resume(path, model, optimizer)
    assert caught.value.key == "optimizer"
    assert not optimizer.state
    assert_same(resume(path, model, optimizer, exclude="optimizer.param_groups"), saved)
    assert optimizer.param_groups[0]["lr"] == 0.125


def test_a_scheduler_is_not_given_another_groups_rate(path):
    def make(flips):
        model = layers("ab")
        groups = [{"params": model[n].parameters(), "lr": lr} for n, lr in [("a", 1), ("b", 2)]]
        optimizer = AdamW(groups[::-1] if flips else groups)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    shardkeep.save(path, make(False))
    with pytest.raises(MismatchError, match="'scheduler'") as caught:
        shardkeep.load(path, make(True))
    assert caught.value.key == "optimizer"
    assert shardkeep.load(path, make(True), exclude="scheduler")["scheduler"].base_lrs == [2, 1]


@BY_NAME
def test_other_frozen_layers(path, save):
    def without(frozen):
        def make(model):
            model[frozen].requires_grad_(False)
            return AdamW([p for p in model.parameters() if p.requires_grad])

        return make

    saved, model = trained(path, save, without("a")), layers("abc", seed=1)
    optimizer, found = without("c")(model), LoadReport()
    with pytest.raises(MismatchError, match="partial=True") as caught:
        resume(path, model, optimizer)
    assert caught.value.key.startswith("optimizer.state.a.")
    loaded = resume(path, model, optimizer, partial=True, report=found)
    assert_same(loaded, {name: saved[name] for name in ("b.weight", "b.bias")})
    assert sorted(found.missing) == ["optimizer.state.a.bias", "optimizer.state.a.weight"]
    assert all(name.startswith("optimizer.state.c.") for name in found.unexpected)
    assert found.unexpected


def test_new_parameters_start_fresh_and_are_reported(path):
    saved, model, found = trained(path), layers("anbc", seed=1), LoadReport()
    optimizer = AdamW(model.parameters())
    assert_same(resume(path, model, optimizer, partial=True, report=found), saved)
    assert sorted(found.missing) == [
        f"{part}.n.{name}" for part in ("model", "optimizer.state") for name in ("bias", "weight")
    ]
    take_steps(model, optimizer, 1)
    assert [int(optimizer.state[model[name].bias]["step"]) for name in "an"] == [3, 1]


@BY_NAME
def test_moments_go_where_a_rename_sends_their_weight(path, save):
    saved, model = trained(path, save), layers("abx", seed=1)
    rename = {"model.a": "model.b", "model.b": "model.a", "model.c": "model.x"}
    loaded = resume(path, model, AdamW(model.parameters()), rename=rename)
    swap = str.maketrans("abc", "bax")
    assert_same(loaded, {name[0].translate(swap) + name[1:]: saved[name] for name in saved})


def test_a_layer_is_inserted_under_a_name_that_has_moved(path):
    saved, model = trained(path), layers("abcd", seed=1)
    optimizer = AdamW(model.parameters())
    loaded = resume(path, model, optimizer, rename={"model.c": "model.d"}, partial=True)
    assert_same(loaded, {name.replace("c.", "d."): entry for name, entry in saved.items()})


@BY_NAME
def test_moments_follow_a_rename_in_a_conversion(path, tmp_path, save):
    saved, model = trained(path, save), layers("abx", seed=1)
    rename = {"model.a": "model.b", "model.b": "model.a", "model.c": "model.x"}
    shardkeep.convert(path, tmp_path / "renamed", to="shardkeep", rename=rename)
    loaded = resume(tmp_path / "renamed", model, AdamW(model.parameters()))
    swap = str.maketrans("abc", "bax")
    assert_same(loaded, {name[0].translate(swap) + name[1:]: saved[name] for name in saved})
    with pytest.raises(UsageError, match="rename only the weights"):
        shardkeep.convert(path, tmp_path / "parted", to="shardkeep", rename={"*.a": "*.y"})


@BY_NAME
@pytest.mark.parametrize("choice", [{"select": "optimizer"}, {"exclude": "model"}, None])
def test_the_optimizer_loads_without_the_weights(path, save, choice):
    saved, model = trained(path, save), layers("cab", seed=1)
    optimizer = AdamW(model.parameters())
    state = {"optimizer": optimizer} | ({"model": model} if choice else {})
    shardkeep.load(path, state, **choice or {})
    assert_same(moments(model, optimizer), saved)
    assert_same(model.state_dict(), layers("cab", seed=1).state_dict())


def save_apart(path, model, optimizer):
    shardkeep.save(path, {"optimizer": optimizer})


@pytest.mark.parametrize("with_model", [False, True])
@pytest.mark.parametrize(
    ("order", "chosen"), [("cab", "cab"), ("abc", "cab"), ("abcd", "abd"), ("abcd", "bcd")]
)
def test_an_optimizer_saved_without_its_model_notices_a_move(path, order, chosen, with_model):
    trained(path, save_apart)
    model = layers(order)
    optimizer = AdamW(one for name in chosen for one in model[name].parameters())
    state = {"optimizer": optimizer} | ({"model": model} if with_model else {})
    with pytest.raises(MismatchError, match="is not where it was saved") as caught:
        shardkeep.load(path, state, ignore_missing=with_model)
    assert caught.value.key == "optimizer"
    assert not optimizer.state


@pytest.mark.parametrize("names", ["abc", "axc", "xyz"])
def test_an_optimizer_saved_without_its_model_loads_while_nothing_has_moved(path, names):
    saved, model = trained(path, save_apart), nn.Sequential(layers(names))
    optimizer = shardkeep.load(path, {"optimizer": AdamW(model.parameters())})["optimizer"]
    assert_same(list(moments(model, optimizer).values()), list(saved.values()))


def test_an_unrelated_module_that_contains_itself_does_not_fail_a_save(path):
    looped = nn.Module()
    looped.parent = looped
    saved, model = trained(path, save_apart), layers("abc")
    shardkeep.load(path, {"optimizer": (optimizer := AdamW(model.parameters()))})
    assert_same(moments(model, optimizer), saved)


def test_a_group_that_is_added_between_saves_without_the_model_is_guarded_too(path):
    model = layers("abc")
    save_apart(path, model, optimizer := AdamW(model["a"].parameters()))
    optimizer.add_param_group({"params": model["b"].parameters()})
    save_apart(path, model, take_steps(model, optimizer))
    other = AdamW([{"params": model[name].parameters()} for name in "ac"])
    with pytest.raises(MismatchError, match=r"'b\.weight' is not where"):
        shardkeep.load(path, {"optimizer": other})


def test_stages_that_number_their_own_layers_resume_without_their_models(ranks, path):
    def run(rank):
        model = layers(["ab", "ba"][rank])
        save_apart(path, model, optimizer := take_steps(model, AdamW(model.parameters())))
        shardkeep.load(path, {"optimizer": (fresh := AdamW(model.parameters()))})
        assert_same(moments(model, fresh), moments(model, optimizer))

    ranks.warn(2, run, "optimizer.state")


def test_named_moments_never_go_to_parameters_that_have_no_name(path):
    trained(path)
    loose = [nn.Parameter(one.detach()) for one in layers("abc").parameters()]
    with pytest.raises(MismatchError, match="put its module in the state") as caught:
        shardkeep.load(path, {"optimizer": AdamW(loose)})
    assert caught.value.key == "optimizer"


def test_an_average_is_loaded_in_place_of_the_weights(path):
    model, average = layers("ab"), layers("ab", seed=5)
    optimizer = take_steps(model, AdamW(model.parameters()))
    shardkeep.save(path, {"model": model, "average": average, "optimizer": optimizer})
    other = layers("ba", seed=1)
    choice = {"select": ["average", "optimizer"], "rename": {"average": "model"}}
    assert_same(resume(path, other, AdamW(other.parameters()), **choice), moments(model, optimizer))
    assert_same(other.state_dict(), average.state_dict())


@pytest.mark.filterwarnings("ignore:optimizer contains")
@pytest.mark.parametrize("save", [save_natively, save_by_position])
def test_a_parameter_that_is_listed_twice(path, save):
    def make(model):
        model.b.weight = model.a.weight
        return AdamW([one for layer in model.values() for one in layer.parameters()])

    saved, model = trained(path, save, make), layers("abc", seed=1)
    assert_same(resume(path, model, make(model)), saved)


def test_a_position_is_not_taken_for_a_name_in_a_parameter_list(path):
    def make():
        whole = nn.Module()
        whole.outside, whole.inside = nn.Parameter(ramp(2)), nn.ParameterList([ramp(2), ramp(2)])
        return whole, AdamW(whole.parameters())

    saved, optimizer = make()
    save_natively(path, saved.inside, take_steps(saved, optimizer))
    model, resumed = make()
    resume(path, model.inside, resumed)
    assert_same(moments(model, resumed), moments(saved, optimizer))


def test_another_kind_of_optimizer_is_refused_even_without_moments(path):
    trained(path, make=lambda model: torch.optim.SGD(model.parameters()))
    with pytest.raises(MismatchError, match="'betas'") as caught:
        resume(path, model := layers("abc"), AdamW(model.parameters()))
    assert caught.value.key == "optimizer"


def test_stocks_flattened_form_is_refused_by_name(path):
    model = layers("ab")
    optimizer = AdamW(model.parameters())
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    flat = get_state_dict(model, optimizer, options=options)
    stock.save({"model": flat[0], "optimizer": flat[1]}, checkpoint_id=path)
    with pytest.raises(MismatchError, match="flatten_optimizer_state_dict") as caught:
        resume(path, model, optimizer, partial=True)
    assert caught.value.key == "optimizer"


def test_a_rate_that_differs_between_replicas_is_named_and_kept(ranks, path):
    def work(rank):
        save_natively(path, model := layers("a"), AdamW(model.parameters(), lr=1 + rank))
        resume(path, model, optimizer := AdamW(model.parameters()))
        return optimizer.param_groups[0]["lr"]

    assert ranks.warn(2, work, "'optimizer.param_groups.0.lr'") == [1, 2]


def test_one_optimizer_for_several_modules_and_a_loose_parameter(path):
    def make(order):
        parts = {"encoder": layers("a"), "decoder": layers("a"), "scale": nn.Parameter(ramp(4))}
        whole = nn.Module()
        for name in order:
            setattr(whole, name, parts[name])
        return whole, parts | {"optimizer": AdamW(whole.parameters())}

    saved, state = make(["scale", "encoder", "decoder"])
    expected = moments(saved, take_steps(saved, state["optimizer"]))
    shardkeep.save(path, state)
    resumed, state = make(["decoder", "encoder", "scale"])
    shardkeep.load(path, state)
    assert_same(moments(resumed, state["optimizer"]), expected)


@needs_torch("2.9")
def test_the_optimizers_own_names_need_no_model(path):
    model = layers("ab")
    saved = moments(model, optimizer := take_steps(model, AdamW(model.named_parameters())))
    shardkeep.save(path, optimizer)
    optimizer = AdamW([*model.named_parameters()][::-1])
    assert_same(moments(model, shardkeep.load(path, optimizer)), saved)
    assert optimizer.param_groups[0]["param_names"][0] == "b.bias"


class SortedByName(AdamW):
    """Keys its state by name, and lists the names sorted, as torchrec's optimizers do."""

    def __init__(self, model):
        super().__init__(model.parameters())
        self.by_name = dict(model.named_parameters())

    def state_dict(self):
        state = {name: self.state[p] for name, p in self.by_name.items() if p in self.state}
        return {"state": state, "param_groups": [{"params": sorted(self.by_name), "lr": 0.5}]}

    def load_state_dict(self, saved):
        for name, entry in saved["state"].items():
            self.state[self.by_name[name]] = entry


@pytest.mark.parametrize("make_saved", [SortedByName, lambda model: AdamW(model.parameters())])
def test_an_optimizer_with_sorted_names(path, make_saved):
    saved, model = trained(path, make=make_saved), layers("cab")
    assert_same(resume(path, model, SortedByName(model)), saved)
    assert_same(resume(path, model, AdamW(model.parameters())), saved)


def test_positions_load_while_nothing_contradicts_them(path):
    saved, model = trained(path, save_by_position), layers("abc", seed=1)
    assert_same(resume(path, model, AdamW(model.parameters())), saved)


def test_a_sorted_dict_of_weights_says_nothing_about_positions(path):
    def save_sorted(path, model, optimizer):
        save_by_position(path, dict(sorted(model.state_dict().items())), optimizer)

    saved, model = trained(path, save_sorted), layers("abc", seed=1)
    assert_same(resume(path, model, AdamW(model.parameters())), saved)


@pytest.mark.parametrize(
    ("order", "make", "fact"),
    [
        ("cab", lambda model: AdamW(model.parameters()), "in another order"),
        ("abc", by_kind, r"\[6\].*\[3, 3\]"),
    ],
)
def test_positions_that_are_in_doubt_are_refused(path, order, make, fact):
    trained(path, save_by_position)
    model = layers(order, seed=1)
    with pytest.raises(MismatchError, match=fact) as caught:
        resume(path, model, make(model))
    assert caught.value.key == "optimizer"
    assert_same(model.state_dict(), layers(order, seed=1).state_dict())


def test_stock_resumes_from_ours_by_name(path):
    saved, model = trained(path), layers("abc", seed=1)
    optimizer = AdamW(model.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    stock.load(state, checkpoint_id=path)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_same(moments(model, optimizer), saved)


def test_inspect_and_diff_name_the_parameter(tmp_path):
    model = layers("ab")
    optimizer = take_steps(model, AdamW(model.parameters()))
    save_natively(tmp_path / "before", model, optimizer)
    optimizer.state[model.b.weight]["exp_avg"][0, 0] += 1
    save_natively(tmp_path / "after", model, optimizer)
    assert "optimizer.state.a.bias.exp_avg_sq" in str(report("inspect", tmp_path / "after"))
    found = report("diff", tmp_path / "before", tmp_path / "after", status=1)
    assert [one["key"] for one in found["differences"]] == ["optimizer.state.b.weight.exp_avg"]


def stage_of(rank, stages, seed):
    """Its share of six layers, which keep their names."""
    model = layers("abcdef"[rank * 6 // stages : (rank + 1) * 6 // stages], seed)
    return model, by_kind(model, 0.25 + seed, 0.75 + seed)


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_pipeline_stages_share_a_key_and_resume_on_any_number(ranks, path, stages):
    def save(rank):
        model, optimizer = stage_of(rank, 2, seed=0)
        save_natively(path, model, take_steps(model, optimizer))
        return moments(model, optimizer)

    def load(rank):
        model, optimizer = stage_of(stages - 1 - rank, stages, seed=1)
        loaded = resume(path, model, optimizer)
        assert [group["lr"] for group in optimizer.param_groups] == [0.75, 0.25]
        return loaded

    def joined(parts):
        return {name: entry for part in parts for name, entry in part.items()}

    saved = joined(ranks.run(2, save))
    assert len(saved) == 12
    assert_same(joined(ranks.run(stages, load)), saved)
