"""Models go from a folder into their shards, and from those into a folder, on several ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

import shardkeep
from support import tiny_models
from support.tiny_models import assert_same_folder, assert_same_model, make_folder, on_meta


def with_fsdp2(model):
    for module in (*model.model.layers, model):
        fully_shard(module)
    return model


def spread(**sizes):
    """Shards a model by transformers' own plans."""

    def shard(model):
        config, _, mesh = model.prepare_distribute_model(DistributedConfig(**sizes))
        return model.maybe_distribute_model(model, config, mesh)

    return shard


LAYOUTS = {
    "fsdp": (3, with_fsdp2),
    "tp": (2, spread(tp_size=2)),
    "ep": (2, spread(tp_size=2, ep_size=2)),
    "fsdp and ep": (4, spread(fsdp_size=4, ep_size=2)),
    "fsdp and tp": (4, spread(fsdp_size=2, tp_size=2)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss"])
def test_in_and_out(model_type, layout, ranks, tmp_path):
    size, shard = LAYOUTS[layout]
    folder, out = tmp_path / "folder", tmp_path / "out"
    make_folder(folder, model_type)
    expected = tiny_models.pretrained(folder)
    logits = tiny_models.logits(expected)

    def work(rank):
        model = shardkeep.load(folder, shard(on_meta(folder)))
        assert any(hasattr(one, "placements") for one in model.parameters())
        shardkeep.export(out, model, max_shard_size="30KB")
        shardkeep.save(tmp_path / "checkpoint", {"model": model, "step": 1})
        torch.testing.assert_close(tiny_models.logits(model), logits)

    ranks.run(size, work)
    assert_same_folder(out, folder)
    assert_same_model(tiny_models.pretrained(out), expected)
    shardkeep.convert(tmp_path / "checkpoint", tmp_path / "converted", to="hf")
    assert_same_folder(tmp_path / "converted", folder)


def test_the_stages_of_a_pipeline_make_one_folder(ranks, path, tmp_path):
    make_folder(path, "mixtral")

    def work(rank):
        model = shardkeep.load(path, spread(pp_size=2)(on_meta(path)))
        assert len(model.state_dict()) < len(on_meta(path).state_dict())
        shardkeep.export(tmp_path / "out", model)

    ranks.run(2, work)
    assert_same_folder(tmp_path / "out", path)


def test_a_background_export_has_the_weights_of_its_call(ranks, path, tmp_path):
    make_folder(path, "qwen3_moe", tie_word_embeddings=True)

    def work(rank):
        model = shardkeep.load(path, with_fsdp2(on_meta(path)))
        future = shardkeep.async_export(tmp_path / "out", model, max_shard_size="30KB")
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.zero_()
        dist.barrier()
        future.result()

    ranks.run(2, work)
    assert_same_folder(tmp_path / "out", path)


def test_with_private_directories_rank_0_gets_the_whole_folder(ranks, hosts, path):
    make_folder(path, "mixtral")

    def work(rank):
        model = shardkeep.load(path, with_fsdp2(on_meta(path)))
        shardkeep.export("out", model, max_shard_size="30KB")

    ranks.run(3, work, [hosts[0], hosts[1], hosts[0]])
    assert_same_folder(hosts[0] / "out", path)
    assert list(hosts[1].iterdir()) == []


def test_an_export_that_fails_on_one_rank_leaves_the_earlier_one(ranks, path, tmp_path):
    make_folder(path, "mixtral")
    out = tmp_path / "out"
    shardkeep.export(out, tiny_models.pretrained(path))
    before = sorted(out.iterdir())

    def work(rank):
        import resource
        import signal

        model = with_fsdp2(tiny_models.tiny_model(on_meta(path).config, seed=1))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        unlimited = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, unlimited[1]) if rank == 1 else unlimited)
        try:
            shardkeep.export(out, model, max_shard_size="30KB", force=True)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, unlimited)

    ranks.fail(2, work, "large", rank=1)
    assert sorted(out.iterdir()) == before
    assert_same_folder(out, path)
