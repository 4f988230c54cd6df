"""transformers' Trainer, attached."""

import signal

import peft
import pytest
import torch
import transformers

import shardkeep
from support import tiny_models
from support.trainer_jobs import STEPS, TransformersJob, finish, launch


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """The weights of a run that never stops, and knows nothing of shardkeep."""
    known = {}

    def weights(parallel, **options):
        key = parallel, str(options)
        if key not in known:
            root = tmp_path_factory.mktemp("unbroken")
            options = options | {"save_strategy": "no"}
            known[key], _ = finish(TransformersJob(root, parallel, False, options=options))
        return known[key]

    return weights


def names_in(folder):
    return sorted(entry.name for entry in folder.iterdir())


@pytest.mark.parametrize("parallel", [pytest.param("ddp", marks=pytest.mark.long), "fsdp"])
def test_killed_and_preempted_it_ends_with_an_unbroken_runs_weights(parallel, unbroken, path):
    killed = launch(TransformersJob(path, parallel, signalled_at=(7, signal.SIGKILL)))
    assert [outcome.error for outcome in killed] == ["died"] * 2
    stopped = launch(TransformersJob(path, parallel, resume=True, signalled_at=(7, signal.SIGTERM)))
    assert [(one.error_type, one.error) for one in stopped] == [("SystemExit", "143")] * 2
    weights, taken = finish(TransformersJob(path, parallel, resume=True))
    assert taken[0] > 7
    tiny_models.assert_same_tensors(weights, unbroken(parallel))
    assert [name for name in names_in(path) if name != "steps"] == ["checkpoint-10", "checkpoint-9"]
    published = tiny_models.pretrained(path / f"checkpoint-{STEPS}")
    tiny_models.assert_same_tensors(published.state_dict(), weights)


@pytest.mark.long
def test_it_takes_over_a_run_of_the_trainers_own_and_goes_back_to_a_named_step(unbroken, path):
    launch(TransformersJob(path, is_attached=False, signalled_at=(4, signal.SIGKILL)))
    for outcome in launch(TransformersJob(path)):
        assert isinstance(outcome.raised, shardkeep.ConflictError), outcome.trace
    for resume, first in ((True, 4), (str(path / "checkpoint-9"), 10)):
        weights, taken = finish(TransformersJob(path, resume=resume))
        assert taken[0] == first
        tiny_models.assert_same_tensors(weights, unbroken("ddp"))
    # On another number of ranks, and sharded.
    weights, taken = finish(TransformersJob(path, "fsdp", resume=True), size=3)
    tiny_models.assert_same_tensors(weights, unbroken("ddp"))

    for outcome in launch(TransformersJob(path)):
        assert isinstance(outcome.raised, shardkeep.UsageError), outcome.trace
        assert "resume_from_checkpoint=True" in outcome.error


def test_it_trains_on_while_it_saves_and_mends_a_folder_that_a_kill_has_left(path):
    weights, _ = finish(TransformersJob(path, holds_saves_until=5))
    folder = path / f"checkpoint-{STEPS}"
    (folder / "model.safetensors.index.json").unlink()
    (folder / "model.safetensors").write_bytes(b"half")
    (folder / "notes.txt").write_text("of a callback")
    (path / "checkpoint-12").mkdir()  # get_last_checkpoint() finds this one
    job = TransformersJob(path, resume=str(path / "checkpoint-12"), options={"max_steps": 11})
    assert finish(job)[1] == [11]
    assert (folder / "notes.txt").exists()
    tiny_models.assert_same_tensors(tiny_models.pretrained(folder).state_dict(), weights)


@pytest.mark.long
def test_the_best_model_is_kept_and_loaded_at_the_end(path, tmp_path):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 3,
        "load_best_model_at_end": True,
        "metric_for_best_model": "loss",
        "greater_is_better": True,  # so the first is the best
        "save_total_limit": 1,
    }
    expected, _ = finish(TransformersJob(tmp_path / "own", "ddp", False, options=options))
    launch(TransformersJob(path, options=options, signalled_at=(7, signal.SIGTERM)))
    weights, _ = finish(TransformersJob(path, resume=True, options=options))
    tiny_models.assert_same_tensors(weights, expected)
    tiny_models.assert_same_tensors(
        tiny_models.pretrained(path / "checkpoint-3").state_dict(), weights
    )


@pytest.mark.long
def test_a_lora_run_resumes_and_publishes_adapters(unbroken, path):
    options = {"lora": True, "gradient_accumulation_steps": 2}
    launch(TransformersJob(path, options=options, signalled_at=(4, signal.SIGTERM)))
    weights, _ = finish(TransformersJob(path, resume=True, options=options))
    tiny_models.assert_same_tensors(weights, unbroken("ddp", **options))
    base = tiny_models.tiny_model(tiny_models.tiny_config("llama", tie_word_embeddings=True))
    opened = peft.PeftModel.from_pretrained(base, path / f"checkpoint-{STEPS}")
    tiny_models.assert_same_tensors(opened.state_dict(), weights)


def test_a_local_tier_is_refused_and_leaves_the_trainer_as_it_was(path, tmp_path):
    arguments = transformers.TrainingArguments(path, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(torch.nn.Linear(1, 1), arguments)
    with pytest.raises(shardkeep.UnsupportedError, match="no local tier"):
        shardkeep.attach(trainer, local=tmp_path / "local")
    assert type(trainer) is transformers.Trainer
