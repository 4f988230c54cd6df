"""Jobs of transformers' and Lightning's Trainers, as their manuals have them, plus one line.

Each has dropout, shuffled data, a schedule and several epochs, so that an inexact resume shows.
"""

import gc
import os
import signal
import threading
from dataclasses import dataclass, field

import lightning
import torch
import torch.distributed as dist
import transformers

import shardkeep
from shardkeep._runtime import pending_saves
from support import tiny_models
from support.ranks import Ranks

STEPS = 10
ROWS = torch.randint(128, (16, 8), generator=torch.Generator().manual_seed(0))
# What each job would otherwise import anew.
PRELOAD = [
    __name__,
    "gcsfs",  # Lightning imports it, and s3fs, to tell that a path is no bucket
    "peft",
    "s3fs",
    "shardkeep._huggingface.record",
    "shardkeep._trainers.lightning",
    "shardkeep._trainers.transformers",
    "torch._dynamo",
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.fsdp",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
]


def launch(job, size=2):
    """Runs a job in new processes, as torchrun would, and returns each rank's outcome."""
    environment = dict(os.environ)

    def work(rank):
        gc.freeze()  # or each collection would copy all that the process has inherited
        os.environ.update(environment, MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        if size > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GROUP_RANK="0")
            os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        if isinstance(job, Job):
            job.hold_saves()
        return job()

    ranks = Ranks(preload=PRELOAD)
    try:
        return ranks.attempt(size, work)
    finally:
        ranks.close()


def finish(job, size=2):
    """Rank 0's result of a job that must end well."""
    outcomes = launch(job, size)
    for outcome in outcomes:
        assert outcome.error is None, outcome.trace or outcome.error
    return outcomes[0].value


@dataclass
class Job:
    root: str
    parallel: str = "ddp"
    is_attached: bool = True
    resume: object = None
    # After this step, SIGKILL goes to every rank, or SIGTERM to the last.
    signalled_at: tuple[int, int] = (0, 0)
    options: dict = field(default_factory=dict)

    # If set, nothing may be written in the background until training has taken this step.
    holds_saves_until: int = 0

    def hold_saves(self):
        self.may_write = threading.Event()
        if self.holds_saves_until:
            pending_saves.lower_priority = self._await_step  # each save calls it before it writes

    def _await_step(self):
        assert self.may_write.wait(30), "training waits for a background save"

    def model(self):
        config = tiny_models.tiny_config("llama", attention_dropout=0.2, tie_word_embeddings=True)
        return tiny_models.tiny_model(config, seed=1 if self.resume else 0).train()

    def after_step(self, step, taken):
        taken.append(step)
        if step == self.holds_saves_until:
            self.may_write.set()
        at, number = self.signalled_at
        if step == at and (
            number == signal.SIGKILL or dist.get_rank() == dist.get_world_size() - 1
        ):
            os.kill(os.getpid(), number)

    @staticmethod
    def result(model, taken):
        """The weights at the end, and the steps that this job has taken."""
        return {k: tiny_models.whole(v).clone() for k, v in model.state_dict().items()}, taken


class TransformersJob(Job):
    def __call__(self):
        options, taken, job = dict(self.options), [], self
        bucket, model = options.pop("bucket", None), self.model()
        if options.pop("lora", False):
            import peft

            torch.manual_seed(len(str(self.resume)))
            base = tiny_models.tiny_model(model.config).train()
            model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))

        class Watch(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                job.after_step(state.global_step, taken)

        defaults = {
            "max_steps": STEPS,
            "save_steps": 3,
            "save_total_limit": 2,
            "per_device_train_batch_size": 2,
            "learning_rate": 1e-2,
            "use_cpu": True,
            "disable_tqdm": True,
            "fsdp": self.parallel == "fsdp" or None,
        }
        arguments = transformers.TrainingArguments(str(self.root), **defaults | options)
        if self.parallel == "fsdp":
            allow_fsdp_on_the_cpu()
        rows = [{"input_ids": row, "labels": row} for row in ROWS]
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=[Watch()]
        )
        if self.is_attached:
            shardkeep.attach(trainer, bucket)
        trainer.train(resume_from_checkpoint=self.resume)
        assert hasattr(next(model.parameters()), "placements") == (self.parallel == "fsdp")
        return self.result(model, taken)


def allow_fsdp_on_the_cpu():
    """On the CPU, accelerate would silently use DDP in its place."""
    import accelerate

    def make_state(state, *arguments, fsdp_plugin=None, **options):
        own(state, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin
            accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP

    own = accelerate.state.AcceleratorState.__init__
    accelerate.state.AcceleratorState.__init__ = make_state


class LanguageModel(lightning.LightningModule):
    def __init__(self, rate=1e-2, model=None):
        super().__init__()
        self.save_hyperparameters(ignore="model")
        self.model = model or Job("").model()

    def configure_model(self):
        if self.device_mesh is not None:
            from torch.distributed.fsdp import fully_shard

            for module in (*self.model.model.layers, self.model):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), self.hparams.rate)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class LightningJob(Job):
    def __call__(self):
        from lightning.fabric.plugins.environments import TorchElasticEnvironment
        from lightning.pytorch import callbacks, strategies

        options, taken, size = dict(self.options), [], dist.get_world_size()
        keeper = {"every_n_train_steps": 3, "save_last": True} | options.pop("keeper", {})
        module = LanguageModel(model=self.model())
        torch.manual_seed(dist.get_rank())
        strategy = {"ddp": "ddp", "fsdp": strategies.ModelParallelStrategy(size, 1), "one": "auto"}
        watch = callbacks.LambdaCallback(
            on_train_batch_end=lambda trainer, *_: self.after_step(trainer.global_step, taken)
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=size,
            strategy=strategy[self.parallel],
            plugins=[TorchElasticEnvironment()] if size > 1 else [],
            max_steps=STEPS,
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            callbacks=[watch, callbacks.ModelCheckpoint(self.root, **keeper)],
            **options,
        )
        if self.is_attached:
            shardkeep.attach(trainer)
        loader = torch.utils.data.DataLoader(ROWS, batch_size=2 * (3 - min(size, 2)), shuffle=True)
        trainer.fit(module, loader, torch.utils.data.DataLoader(ROWS[:4]), ckpt_path=self.resume)
        return self.result(module, taken)
