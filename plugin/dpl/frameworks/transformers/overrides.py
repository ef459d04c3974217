"""The methods of Hugging Face's Trainer that dpl overrides. Its loops stay its own.

Trainer asks for the batches of one optimizer step, and calls `training_step` on each. It gets as
many as it has asked for, so that its callbacks and counts are as ever. All but the last are empty,
and the last holds this rank's microbatches.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn
from transformers.trainer_utils import has_length

import dpl
from dpl import comparing
from dpl.frameworks.transformers import last_step, refusals, trl
from dpl.frameworks.transformers.accelerator import DplAccelerator, refuse_gather
from dpl.frameworks.transformers.batches import TrainingBatches
from dpl.frameworks.transformers.evaluation import EvaluationShares
from dpl.replacing import replaced

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class TrainerOptions(NamedTuple):
    of_optimizer: dict[str, Any]
    of_loader: dict[str, Any]
    lengths: bool | Sequence[int]
    save_on_failure: bool | None


class _StepInputs:
    def __init__(self, batch: Any = None) -> None:
        self.batch = batch
        self.trained: list[Any] = []  # the microbatches that have run, but for filler


class TrainerOverrides(_Base):
    _dpl_options: TrainerOptions
    _dpl_batches: TrainingBatches | None = None
    _dpl_resumed: str | None = None  # a checkpoint whose random generators are yet to be loaded
    _dpl_evaluation: tuple[EvaluationShares, trl.TrlMetrics] | None = None

    # Setting up.

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        refusals.check_arguments(args)
        if args.world_size != dpl.size():  # they were made before the ranks had joined
            del args._setup_devices
            args._setup_devices  # noqa: B018 (a cached property, which sets them up again)
        if args.world_size != dpl.size():
            raise dpl.DplError(
                f"Accelerate takes this job of {dpl.size()} ranks for one of {args.world_size}. "
                "Call torch.distributed.init_process_group('dpl') before making TrainingArguments."
            )
        ranks = comparing.ranks_represented(dpl.size())
        if ranks > dpl.size() and "_dpl_ranks" not in vars(args):
            # This is the one process of dpl-run --compare, which takes all ranks' samples.
            args.per_device_train_batch_size *= ranks
            args._dpl_ranks = ranks
        args._n_gpu = min(args.n_gpu, 1)  # a rank has one GPU, and no nn.DataParallel
        args.accelerator_config.even_batches = True  # so all ranks count the same steps
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = DplAccelerator

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        super().create_optimizer(*args, **kwargs)
        options = self._dpl_options.of_optimizer
        if not isinstance(optimizer := self._plain_optimizer(), dpl.WrappedOptimizer):
            dpl.DistributedOptimizer(optimizer, self.model, **options)
        return self.optimizer

    def _plain_optimizer(self) -> Any:
        optimizer = self.optimizer
        return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer

    # Training.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_step.last_checkpoint(self)
            if resume_from_checkpoint is None:
                raise ValueError(f"there is no whole checkpoint in {self.args.output_dir}")
        self._dpl_resumed = resume_from_checkpoint or None
        try:
            with last_step.saving_on_failure(self, self._dpl_options.save_on_failure):
                output = super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            if self._dpl_batches is not None:
                self._dpl_batches.close()
            self._dpl_batches = None
        dpl.barrier()  # the first rank may still be writing a checkpoint
        return output

    def get_train_dataloader(self) -> Any:
        return self.accelerator.prepare(super().get_train_dataloader())

    def set_initial_training_values(self, args: Any, dataloader: Any, *rest: Any) -> Any:
        values = super().set_initial_training_values(args, dataloader, *rest)
        source, options = self.accelerator.source_of(dataloader), self._dpl_options
        steps = values[1]  # in an epoch
        self._dpl_batches = TrainingBatches(source, args, steps, options.lengths, options.of_loader)
        return values

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: Any) -> Any:
        """Trainer's own iterator is never read. A new one tells that an epoch has begun."""
        assert self._dpl_batches is not None
        if checkpoint := self._dpl_resumed:
            self._dpl_resumed = None
            dpl.load(Path(checkpoint, last_step.GENERATORS), missing_ok=True)
        batch = self._dpl_batches.take(epoch_iterator, self.state.global_step)
        if batch is None:
            return [], None
        return [*(_StepInputs() for _ in range(num_batches - 1)), _StepInputs(batch)], None

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, _StepInputs):  # the script calls this by itself
            return super().training_step(model, inputs, *args, **kwargs)
        if inputs.batch is None:
            return torch.zeros((), device=self.args.device)
        model.train()  # also on a rank that has no microbatch
        self.optimizer.train()
        metrics, is_filler = trl.TrlMetrics(self, "train"), not len(inputs.batch)
        stock_step = super().training_step

        def run(part: Any) -> Tensor:
            count = self._get_num_items_in_batch([part], torch.device("cpu"))
            try:
                with metrics.recording(part, is_filler), replaced(self.accelerator, items=count):
                    items = None if count is None else count.clamp(min=1).to(self.args.device)
                    loss: Tensor = stock_step(model, part, items)
            except Exception:  # dpl may begin this rank's share again
                inputs.trained.clear()
                metrics.clear()
                raise
            inputs.trained += [] if is_filler else [part]
            return loss.detach()

        with self._as_one_process(), self.accelerator.gathering(refuse_gather):
            loss = inputs.batch.backward(run)
        metrics.combine(as_one_batch=True)
        return loss.to(self.args.device)

    @contextmanager
    def _as_one_process(self) -> Iterator[None]:
        """Has the loss computed as that of one process's whole batch, which dpl then weights."""
        with (
            replaced(self.args, gradient_accumulation_steps=1, average_tokens_across_devices=False),
            replaced(self, current_gradient_accumulation_steps=1, loss_is_scaled_for_ga=True),
        ):
            yield

    def floating_point_ops(self, inputs: Any) -> Any:
        parts = inputs.trained if isinstance(inputs, _StepInputs) else [inputs]
        return sum(map(super().floating_point_ops, parts))

    def _track_num_input_tokens(self, inputs: _StepInputs) -> None:
        if inputs.batch is None or self.args.include_num_input_tokens_seen == "no":
            return
        before = self.state.num_input_tokens_seen
        with self.accelerator.gathering(lambda own: own):
            for part in inputs.trained:
                super()._track_num_input_tokens(part)
        own = torch.tensor(self.state.num_input_tokens_seen - before, device="cpu")
        self.state.num_input_tokens_seen = before + int(dpl.allreduce(own, op="sum"))

    # Evaluation.

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if dpl.size() == 1:
            return super().evaluation_loop(dataloader, *args, **kwargs)
        shares = EvaluationShares.of(self.accelerator.prepare(dataloader), self)
        metrics = trl.TrlMetrics(self, "eval")
        with replaced(self, _dpl_evaluation=(shares, metrics), gather_function=shares.gather):
            output = super().evaluation_loop(shares, *args, **kwargs)
        metrics.combine(as_one_batch=False)
        if has_length(shares.dataset):
            return output
        return output._replace(num_samples=sum(dpl.allgather_object(shares.samples_read)))

    def prediction_step(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if self._dpl_evaluation is not None:
                shares, metrics = self._dpl_evaluation
                stack.enter_context(self._as_one_process())
                stack.enter_context(metrics.recording(None, shares.is_filler))
            return super().prediction_step(*args, **kwargs)

    # Checkpoints. Trainer has no public hook for their parts.

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if not comparing.recorder:  # a trial of dpl-run --compare must not replace a checkpoint
            super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        whole = dpl.state_dict(self._plain_optimizer())  # which also checks for drift
        if self.args.save_on_each_node:
            whole = dpl.broadcast_object(whole)
        with replaced(self.optimizer, state_dict=lambda: whole):
            super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Trainer reads the whole state onto its device, where a sharded one may not fit."""
        device = self.args.device
        if self._dpl_options.of_optimizer["shard"] or device.type == "cpu":
            device = torch.device("cpu")  # torch.load refuses the "cpu:0" of Accelerate
        with replaced(self.args, _setup_devices=device):
            super()._load_optimizer_and_scheduler(checkpoint)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)  # for the stock class
        dpl.save(Path(output_dir, last_step.GENERATORS))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """`get_batch_samples` has loaded dpl's file, which has each rank's own generators too."""
