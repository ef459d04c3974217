"""The public class."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch.optim import Optimizer

import dpl
from dpl import comparing
from dpl.frameworks import job
from dpl.frameworks.lightning import filler, last_step
from dpl.frameworks.lightning.logged import COMBINED, CombinedLog
from dpl.frameworks.lightning.loops import Loops
from dpl.replacing import replaced

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


class DplStrategy(DDPStrategy):
    """Puts Lightning's `Trainer(strategy=...)` on dpl.

    A loader's `batch_size` is per device, and the job trains as one process does on that many
    samples times the ranks. Where a launcher has started the ranks, it decides their number. Under
    plain `python`, Lightning starts as many as `devices` says.

    Args:
        shard: Divides each optimizer's state among the ranks, as in `dpl.DistributedOptimizer`.
        batch_norm: As in `dpl.DistributedOptimizer`.
        loss_reduction: As in `dpl.DistributedOptimizer`.
    """

    def __init__(
        self,
        *,
        shard: bool | Literal["tensors"] = False,
        batch_norm: Literal["sync", "local"] = "sync",
        loss_reduction: Literal["auto", "mean", "sum"] = "auto",
    ) -> None:
        super().__init__(process_group_backend="dpl")
        self._options: dict[str, Any] = {
            "shard": shard,
            "batch_norm": batch_norm,
            "loss_reduction": loss_reduction,
        }
        self._has_joined = False
        self._divides: bool | None = None  # the script's use_distributed_sampler
        self._loops, self._undo = Loops(), ExitStack()

    # The job. Once the ranks have joined, dpl knows their places.

    def _configure_launcher(self) -> None:
        devices = self.parallel_devices
        if devices[0].type not in ("cpu", "cuda"):
            raise dpl.DplError(f"DplStrategy runs on CPUs and CUDA, not on {devices[0].type}")
        if any(device.index not in (None, place) for place, device in enumerate(devices)):
            raise dpl.DplError(
                "DplStrategy gives local rank N the GPU N. Choose GPUs with CUDA_VISIBLE_DEVICES, "
                "not with a list in `devices`."
            )
        if job.is_launched() or self.num_processes * self.num_nodes == 1:
            self._join()
        else:
            super()._configure_launcher()

    def setup_distributed(self) -> None:
        if not self._has_joined:
            super().setup_distributed()
        self._join()

    def _join(self) -> None:
        job.join()
        asked, ranks = self.num_processes * self.num_nodes, comparing.ranks_represented(dpl.size())
        by_default = torch.cuda.device_count() if self.parallel_devices[0].type == "cuda" else 1
        if asked not in (ranks, by_default):
            raise dpl.DplError(
                f"devices and num_nodes ask for {asked} ranks, but {ranks} have been started. "
                "Leave both out, or start that many."
            )
        self._has_joined = True
        self.set_world_ranks()

    @property
    def global_rank(self) -> int:
        return dpl.rank() if self._has_joined else super().global_rank

    @property
    def local_rank(self) -> int:
        return dpl.local_rank() if self._has_joined else super().local_rank

    @property
    def world_size(self) -> int:
        return dpl.size() if self._has_joined else super().world_size

    @property
    def root_device(self) -> torch.device:
        if not self._has_joined:
            return torch.device(super().root_device)
        return dpl.device() if self.parallel_devices[0].type == "cuda" else torch.device("cpu")

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    # A run of fit, validate, test or predict.

    def connect(self, model: Any) -> None:
        super().connect(model)
        self._undo.close()
        self._undo.enter_context(replaced(model, log=CombinedLog(model, self._loops)))

    def setup_environment(self) -> None:
        super().setup_environment()
        module = self.lightning_module
        for step in _STEPS:
            if is_param_in_hook_signature(getattr(module, step), "dataloader_iter", explicit=True):
                raise dpl.DplError(f"DplStrategy needs a {step} of a batch, not of dataloader_iter")
        trainer = module.trainer
        self._loops.begin(trainer)
        trainer.callbacks.insert(0, self._loops)
        self._undo.callback(lambda: trainer.callbacks.remove(self._loops))
        self._layer_sync = None  # dpl synchronizes batch norm with the model left as it is

    def setup(self, trainer: Any) -> None:
        connector = trainer._accelerator_connector
        self._divides = connector.use_distributed_sampler
        if not self._predicts_by_rank():  # Lightning has no public way to leave samplers alone
            self._undo.enter_context(replaced(connector, use_distributed_sampler=False))
        if trainer.state.fn == "fit" or self.world_size > 1:
            super().setup(trainer)
        else:  # DDP's would need a process group
            super(DDPStrategy, self).setup(trainer)

    def configure_ddp(self) -> None:
        """There is no DDP wrapper, since the optimizers reduce the gradients."""

    def _setup_model(self, model: Any) -> Any:
        return model

    def setup_optimizers(self, trainer: Any) -> None:
        super().setup_optimizers(trainer)
        for optimizer in self.optimizers:
            if not isinstance(optimizer, dpl.WrappedOptimizer):
                dpl.DistributedOptimizer(optimizer, self.lightning_module, **self._options)

    def teardown(self) -> None:
        self._loops.close()
        self._undo.close()
        module = self.lightning_module
        with ExitStack() as stack:
            # Lightning would move all to the CPU, while the last step is being saved from the GPU.
            if module is not None and module.trainer.interrupted:
                stack.enter_context(replaced(self, _optimizers=[], _lightning_module=None))
            super().teardown()

    # Batches.

    def _predicts_by_rank(self) -> bool:
        """Predictions that are not returned are written, and each rank must write only its own."""
        trainer = self.lightning_module.trainer
        writes = any(isinstance(each, BasePredictionWriter) for each in trainer.callbacks)
        is_returned = trainer.predict_loop.return_predictions and not writes
        return trainer.state.fn == "predict" and not is_returned

    def process_dataloader(self, dataloader: Any) -> Any:
        if self._predicts_by_rank():
            return dataloader
        return self._loops.shares_of(dataloader, divides=bool(self._divides))

    def batch_to_device(self, batch: Any, *args: Any, **kwargs: Any) -> Any:
        self._loops.begin_batch()
        return super().batch_to_device(batch, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with filler.unrecorded(self.lightning_module, self._loops.is_filler):
            return super().training_step(*args, **kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with filler.unrecorded(self.lightning_module, self._loops.is_filler):
            return super().validation_step(*args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with filler.unrecorded(self.lightning_module, self._loops.is_filler):
            return super().test_step(*args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with filler.unrecorded(self.lightning_module, self._loops.is_filler):
            own = super().predict_step(*args, **kwargs)
        return self._loops.gather(own)

    def reduce(self, tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        return tensor if group == COMBINED else super().reduce(tensor, group, *args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self.optimizers:
                stack.enter_context(optimizer.no_sync())
            yield

    # Checkpoints.

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if not comparing.recorder:  # a trial of dpl-run --compare must not replace a checkpoint
            super().save_checkpoint(*args, **kwargs)

    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:
        if last_step.is_last_step(checkpoint_path):
            return last_step.load(checkpoint_path, self.lightning_module)
        return super().load_checkpoint(checkpoint_path, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        if not last_step.load_optimizers(checkpoint, self.lightning_module, self.optimizers):
            super().load_optimizer_state_dict(checkpoint)

    def remove_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if not comparing.recorder:
            super().remove_checkpoint(*args, **kwargs)

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        plain = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        return dpl.state_dict(plain) or {}  # checks for drift. The first rank alone writes.
