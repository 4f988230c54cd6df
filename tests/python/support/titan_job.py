"""A small job of torchtitan's real optimizers, schedule and EMA, under either checkpoint manager.

It makes the calls that torchtitan's Trainer makes, which needs a later torch and takes far longer
to import. frameworks/titan_on_cpu.py runs that Trainer.
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from support.tools import whole


class Progress:
    """The Trainer's own state."""

    step = 0

    def state_dict(self):
        return {"step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]


class Loader:
    """Random batches. As in torchtitan's loader, each rank has its state under a key of its own."""

    def __init__(self):
        self.key, self.position = f"dp_rank_{dist.get_rank()}", 0

    def next(self):
        self.position += 1 + dist.get_rank()
        return torch.randn(2, 8, generator=torch.Generator().manual_seed(self.position))

    def state_dict(self):
        return {"dp_world_size": dist.get_world_size(), self.key: {"position": self.position}}

    def load_state_dict(self, state):
        if state["dp_world_size"] != dist.get_world_size():
            raise ValueError("another data-parallel degree")
        self.position = state[self.key]["position"]


class Adapter:
    """A state dict adapter whose Hugging Face form has other names, and transposed matrices."""

    fqn_to_index_mapping = hf_assets_path = None

    def to_hf(self, state, to_quantized_layout=False):
        return {f"model.{name}": one.t().contiguous() for name, one in state.items()}

    def from_hf(self, state, is_quantized_layout=False):
        return {name.removeprefix("model."): one.t() for name, one in state.items()}

    def get_hf_storage_reader(self, path, from_quantized=False):
        return torch.distributed.checkpoint.HuggingFaceStorageReader(path)


def _wrap_as_for_quantized_training(layer):
    from torchtitan.quantization._fsdp_tensor import _ShardedFSDPTensor

    class_of_weight = type("Weight", (_ShardedFSDPTensor,), {})
    layer.weight = torch.nn.Parameter(class_of_weight(layer.weight.detach()))


class Job:
    """A job with three layers, of which the middle one is most of the state.

    Half of that layer is above 1 MiB, so its snapshot can overlap training.
    `frozen` and `wrapped` apply to that layer. With `layers`, this rank is a pipeline stage that
    has only those. `options` are those of the manager's Config.
    """

    def __init__(
        self, folder, *, stock=False, seed=0, frozen=False, wrapped=False, layers=None, **options
    ):
        from torchtitan.components import checkpointer, optim

        import shardkeep.torchtitan

        torch.manual_seed(seed)
        self.model = model = torch.nn.Sequential(
            torch.nn.Linear(8, 800), torch.nn.Linear(800, 800), torch.nn.Linear(800, 3)
        )
        model[1].requires_grad_(not frozen)
        if wrapped:
            _wrap_as_for_quantized_training(model[1])
        if layers is None:
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        else:
            self.model = model = torch.nn.ModuleDict({str(n): model[n] for n in layers})
        adam = optim.AdamW.Config(pattern=".*", fused=False)
        self.optimizers = optim.OptimizersContainer.Config(optimizers=[adam]).build(
            model_parts=[model]
        )
        self.schedulers = optim.LRSchedulersContainer.Config(warmup_steps=4).build(
            optimizers=self.optimizers, training_steps=20
        )
        self.ema = optim.EMA.Config(decays=[0.5]).build(model_parts=[model])
        self.progress, self.loader = Progress(), Loader()
        kind = (checkpointer if stock else shardkeep.torchtitan).CheckpointManager
        self.config = kind.Config(**{"interval": 1} | options)
        self.manager = self.config.build(
            model_parts=[model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedulers,
            ema=self.ema,
            extra_states={"train_state": self.progress, "dataloader": self.loader},
            sd_adapter=Adapter(),
            base_folder=str(folder),
        )

    def __enter__(self):
        try:
            self.has_loaded = self.manager.load(step=self.config.load_step)
        except Exception:
            self.manager.close()
            raise
        return self

    def __exit__(self, *_):
        self.manager.close()

    def train(self, until, *, is_last=False):
        """With `is_last`, `until` is the last step of the whole run."""
        while self.progress.step < until:
            self.model(self.loader.next()).square().mean().backward()
            self.manager.maybe_wait_for_staging()
            self.progress.step += 1
            self.optimizers.step()
            self.schedulers.step()
            self.ema.step(self.progress.step)
            self.optimizers.zero_grad()
            self.manager.save(self.progress.step, is_last and self.progress.step == until)

    def weights(self):
        return _copies(self.model.state_dict())

    def state(self):
        """All that is the same on any number of ranks."""
        return {
            "step": self.progress.step,
            "model": self.weights(),
            "optimizer": _copies(self.optimizers.state_dict()),
            "ema": _copies(self.ema.state_dict()),
            "schedule": self.schedulers.state_dict(),
        }


def _copies(state):
    tensors = {name: whole(one) for name, one in state.items() if torch.is_tensor(one)}
    return {name: getattr(one, "_tensor", one).clone() for name, one in tensors.items()}


def run(folder, until=0, *, is_last=False, **options):
    """One job from its start to its end. Returns its last state."""
    with Job(folder, **options) as job:
        job.train(until, is_last=is_last)
        return job.state()


def steps_in(folder):
    return sorted(int(step.name.removeprefix("step-")) for step in folder.glob("step-*"))
