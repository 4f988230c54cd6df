"""A training job for each framework, written as its manual has it. None knows of shardkeep."""

import torch
import torch.distributed as dist

from support import transformer
from support.transformer import Transformer, take_step, tokens


class FabricJob:
    package = "lightning"

    def __init__(self, seed, resume_from=None):
        from lightning.fabric import Fabric
        from lightning.fabric.plugins.environments import TorchElasticEnvironment
        from lightning.fabric.strategies import ModelParallelStrategy

        size = dist.get_world_size()
        strategy = ModelParallelStrategy(
            lambda model, mesh: transformer.fsdp2(model, mesh["data_parallel"]), size, 1
        )
        plugins = [TorchElasticEnvironment()]
        self.fabric = Fabric(accelerator="cpu", devices=size, strategy=strategy, plugins=plugins)
        self.fabric.launch()
        self.model = self.fabric.setup_module(Transformer(seed))
        self.module = self.model.module
        self.optimizer = self.fabric.setup_optimizers(torch.optim.AdamW(self.model.parameters()))
        self.state = {"model": self.model, "optimizer": self.optimizer, "seed": seed}
        if resume_from:
            self.fabric.load(resume_from, self.state)
            assert self.state["seed"] == 0

    def step(self, number):
        self.optimizer.zero_grad()
        self.fabric.backward(loss := self.model(tokens(number)))
        self.optimizer.step()
        return loss.item()

    def save(self, path):
        self.fabric.save(path, self.state)

    @staticmethod
    def merge(path, output):
        from lightning.fabric.cli import _consolidate

        _consolidate([str(path)], standalone_mode=False)
        return torch.load(f"{path}.consolidated")["model"]


class AccelerateJob:
    package = "accelerate"

    def __init__(self, seed, resume_from=None):
        import accelerate

        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, state_dict_type="SHARDED_STATE_DICT"
        )
        self.accelerator = accelerate.Accelerator(cpu=True, fsdp_plugin=plugin)
        # On the CPU it would fall back to DDP, and never call DCP.
        for state in (accelerate.PartialState(), self.accelerator.state):
            state.distributed_type = accelerate.DistributedType.FSDP
        self.accelerator.state.fsdp_plugin = plugin
        model = Transformer(seed)
        optimizer = torch.optim.AdamW(model.parameters())
        self.module, self.optimizer = self.accelerator.prepare(model, optimizer)
        if resume_from:
            self.accelerator.load_state(resume_from)

    def step(self, number):
        self.optimizer.zero_grad()
        self.accelerator.backward(loss := self.module(tokens(number)))
        self.optimizer.step()
        return loss.item()

    def save(self, path):
        self.accelerator.save_state(path)

    @staticmethod
    def merge(path, output):
        import accelerate
        from safetensors.torch import load_file

        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.utils.merge_fsdp_weights(path / "pytorch_model_fsdp_0", output)
        return load_file(output / "model.safetensors")


class TransformersJob:
    package = "transformers"

    def __init__(self, seed, resume_from=None):
        import tempfile

        from transformers import LlamaConfig, LlamaForCausalLM
        from transformers.distributed import DistributedConfig, checkpoint

        spread = DistributedConfig(fsdp_size=dist.get_world_size())
        with tempfile.TemporaryDirectory() as pretrained:
            torch.manual_seed(seed)
            config = LlamaConfig(
                vocab_size=transformer.VOCABULARY,
                hidden_size=16,
                intermediate_size=22,
                num_hidden_layers=2,
                num_attention_heads=2,
            )
            model = LlamaForCausalLM(config)
            config.save_pretrained(pretrained)
            torch.save(model.state_dict(), f"{pretrained}/pytorch_model.bin")
            source = resume_from / "model" if resume_from else pretrained
            self.module = LlamaForCausalLM.from_pretrained(
                source, config=config, distributed_config=spread
            )
        self.optimizer = torch.optim.AdamW(self.module.parameters())
        if resume_from:
            checkpoint.load_optimizer_distributed(
                self.module, self.optimizer, str(resume_from / "optimizer")
            )

    def step(self, number):
        return take_step(
            lambda batch: self.module(batch, labels=batch).loss, self.optimizer, tokens(number)
        )

    def save(self, path):
        from transformers.distributed import checkpoint

        self.module.save_pretrained(path / "model", distributed_checkpoint=True)
        checkpoint.save_optimizer_distributed(self.module, self.optimizer, str(path / "optimizer"))
        assert any((path / "model").glob("shard-*.safetensors"))

    @staticmethod
    def merge(path, output):
        from safetensors.torch import load_file
        from transformers.distributed import consolidate_distributed_checkpoint

        consolidate_distributed_checkpoint(path / "model", output)
        return load_file(next(output.glob("*.safetensors")))
