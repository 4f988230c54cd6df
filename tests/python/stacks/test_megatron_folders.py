"""Reading Megatron's checkpoints. frameworks/test_megatron.py runs Megatron under install()."""

import json

import pytest

import shardkeep
from shardkeep import UnsupportedError
from support.stacks import unpack

VERSIONS = ["megatron/core-0.16.1", "megatron/core-0.21.0"]


@pytest.mark.parametrize("sample", VERSIONS)
def test_the_common_state_is_at_the_top_level(sample, tmp_path):
    source, _ = unpack(sample, tmp_path)
    state = shardkeep.load(source, {"iteration": 0, "args": None, "opt_param_scheduler": None})
    assert (state["iteration"], state["args"].tensor_model_parallel_size) == (3, 2)
    assert state["opt_param_scheduler"] == {"max_lr": 0.01, "num_steps": 24}


def test_other_formats_are_refused_by_name(tmp_path):
    (tmp_path / "legacy/mp_rank_00").mkdir(parents=True)
    (tmp_path / "legacy/mp_rank_00/model_optim_rng.pt").touch()
    (tmp_path / "zarr").mkdir()
    (tmp_path / "zarr/metadata.json").write_text(json.dumps({"sharded_backend": "zarr"}))
    for folder, name in (("legacy", "torch"), ("zarr", "zarr")):
        with pytest.raises(UnsupportedError, match=f"Megatron in the format '{name}'"):
            shardkeep.load(tmp_path / folder)
