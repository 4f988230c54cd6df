"""torchtitan's own Trainer, data loader and debug Llama under torchrun, with our manager."""

import json
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import shardkeep
from support.ranks import free_port
from support.titan_job import steps_in
from support.tools import assert_same, require_package

pytestmark = pytest.mark.long

SCRIPT = Path(__file__).with_name("titan_on_cpu.py")
WHOLE = {"interval": 2, "last_save_model_only": False}


def write_tokenizer_and_text(directory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words, ends = [str(number) for number in range(500)], {"bos_token": "<s>", "eos_token": "</s>"}
    vocabulary = {word: number for number, word in enumerate([*words, *ends.values()])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(ends.values()))
    (directory / "assets").mkdir()
    tokenizer.save(str(directory / "assets/tokenizer.json"))
    (directory / "assets/tokenizer_config.json").write_text(json.dumps(ends))
    draw = random.Random(0)
    rows = [json.dumps({"text": " ".join(draw.choices(words, k=37))}) for _ in range(200)]
    (directory / "data.jsonl").write_text("\n".join(rows))


class Runs:
    """Runs of torchtitan, each with an output folder of its name."""

    def __init__(self, directory):
        self.directory = directory

    def train(self, name, size=2, *, succeeds=True, **job):
        """Returns the job's output."""
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", SCRIPT]
        command += ["--module", SCRIPT.stem, "--config", "recipe", "--output-dir", name]
        variables = {"JOB": json.dumps(job), "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}
        done = subprocess.run(
            command, cwd=self.directory, env=os.environ | variables, capture_output=True, text=True
        )
        assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
        return done.stdout + done.stderr

    def root(self, name):
        return self.directory / name / "checkpoint"

    def losses(self, name):
        return (self.directory / name / "losses").read_text().splitlines()

    def tensors(self, name, step):
        """The weights and the optimizer's state."""
        with shardkeep.open(self.root(name) / f"step-{step}") as saved:
            found = {key: one for key, one in saved.items() if hasattr(one, "shape")}
            return {key: torch.as_tensor(one[...]) for key, one in found.items()}

    def branch(self, name, step):
        """Starts a run with a copy of one step of the unbroken run."""
        shutil.copytree(self.root("unbroken") / f"step-{step}", self.root(name) / f"step-{step}")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """With the run "unbroken", of torchtitan's own manager."""
    for package in ("torchtitan", "grain", "datasets", "renderers"):
        require_package(package)
    runs = Runs(tmp_path_factory.mktemp("torchtitan"))
    write_tokenizer_and_text(runs.directory)
    runs.train("unbroken", stock=True, **WHOLE)
    return runs


def test_a_stock_run_is_taken_over_preempted_and_resumed(runs):
    runs.branch("moved", 2)
    options = WHOLE | {"async_mode": "async_with_pinned_mem", "keep_latest_k": 2}
    options |= {"local": "fast", "local_every": 1}
    output = runs.train("moved", signal_at=4, succeeds=False, **options)
    assert re.search(r"exitcode *: 143", output), output
    assert 4 <= steps_in(runs.root("moved"))[-1] == 2 + len(runs.losses("moved")) < 8
    runs.train("moved", **options)
    assert runs.losses("moved") == runs.losses("unbroken")[2:]
    assert_same(runs.tensors("moved", 8), runs.tensors("unbroken", 8))
    assert steps_in(runs.root("moved"))[0] == 2


def test_the_stock_manager_resumes_our_run(runs):
    runs.train("ours", interval=3, async_mode="async")
    shutil.rmtree(runs.root("ours") / "step-8")
    runs.train("ours", stock=True, **WHOLE)
    assert runs.losses("ours") == runs.losses("unbroken") + runs.losses("unbroken")[6:]
    assert_same(runs.tensors("ours", 8), runs.tensors("unbroken", 8))


def test_another_world_size_trains_as_under_the_stock_manager(runs):
    options = WHOLE | {"exclude_from_loading": ["dataloader"]}
    runs.branch("stock_on_3", 6)
    runs.train("stock_on_3", size=3, stock=True, **options)
    runs.branch("on_3", 4)
    runs.train("on_3", **WHOLE)
    assert "exclude_from_loading" in runs.train("on_3", size=3, load_step=6, succeeds=False)
    runs.train("on_3", size=3, load_step=6, **options)
    assert_same(runs.tensors("on_3", 8), runs.tensors("stock_on_3", 8))


def test_hugging_face_folders_are_those_of_the_stock_manager(runs):
    def weights(name):
        return shardkeep.load(runs.root(name) / "step-8")

    options = {"last_save_in_hf": True, "export_dtype": "bfloat16"}
    for name, stock in (("stock_hf", True), ("hf", False)):
        runs.branch(name, 6)
        runs.train(name, stock=stock, **options)
    assert "model.layers.0.self_attn.q_proj.weight" in weights("hf")
    assert_same(weights("hf"), weights("stock_hf"))

    # Each manager starts from the other's folder.
    for name, stock, source in (("stock_from_hf", True, "hf"), ("from_hf", False, "stock_hf")):
        path = str(runs.root(source) / "step-8")
        runs.train(name, stock=stock, initial_load_in_hf=True, initial_load_path=path)
    assert runs.losses("from_hf") == runs.losses("stock_from_hf")
    assert runs.losses("from_hf")[0] != runs.losses("unbroken")[0]
