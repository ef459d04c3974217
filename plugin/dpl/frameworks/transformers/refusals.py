"""Names the settings of Trainer under which dpl could not train as one process does."""

import os
from typing import Any

import transformers

import dpl
from dpl.frameworks.transformers.trl import classes_of_trl

_TRL_TRAINERS = ("SFTTrainer", "DPOTrainer")
# These sort the batch's samples, or are a mean over its tokens that the graph does not show.
_DPO_LOSSES_OVER_THE_BATCH = ("aot", "aot_pair", "aot_unpaired", "sft")
_SHARDING = "For the optimizer's state give shard=True. To divide the model, use the stock class."


def _refuse(setting: str, remedy: str) -> None:
    raise dpl.DplError(f"dpl's Trainer does not support {setting}. {remedy}")


def check_class(cls: type) -> None:
    if not issubclass(cls, transformers.Trainer):
        raise TypeError(f"{cls.__name__} needs a subclass of transformers.Trainer among its bases")
    for name in classes_of_trl(cls):
        if name not in _TRL_TRAINERS:
            _refuse(f"TRL's {name}", f"Of TRL it supports {' and '.join(_TRL_TRAINERS)}.")


def check_arguments(args: Any) -> None:
    def is_on(mode: str) -> bool:
        """`accelerate launch` turns a mode on by a variable."""
        return os.environ.get(f"ACCELERATE_USE_{mode}", "").lower() in ("true", "1")

    if args.fsdp or is_on("FSDP"):
        _refuse("FSDP", _SHARDING)
    if args.deepspeed or is_on("DEEPSPEED"):
        _refuse("DeepSpeed", _SHARDING)
    if is_on("MEGATRON_LM"):
        _refuse("Megatron-LM", _SHARDING)
    if args.parallelism_config is not None or is_on("PARALLELISM_CONFIG"):
        _refuse("parallelism_config", _SHARDING)
    if args.auto_find_batch_size:
        _refuse("auto_find_batch_size", "Leave it out: a rank that lacks memory cuts finer.")
    if args.enable_jit_checkpoint:
        _refuse("enable_jit_checkpoint", "Leave it out: dpl saves the last step on SIGTERM.")
    if args.train_sampling_strategy == "batch_rebalance":
        _refuse("batch_rebalance", "Leave it out: dpl deals each batch out by its cost.")
    if args.accelerator_config.split_batches:
        _refuse("split_batches", "Divide the per-device batch sizes by the ranks instead.")
    optimizer = getattr(args.optim, "value", args.optim)
    if optimizer.endswith(("lomo", "layerwise")):
        _refuse(f"optim={optimizer!r}", "It updates in backward, before the ranks have reduced.")


def check_trainer(trainer: Any) -> None:
    model = trainer.model
    is_divided = getattr(model, "is_distributed_loading_by_transformers", False)
    if is_divided or (getattr(model, "tp_size", None) or 1) > 1:
        _refuse("a model that is divided among the ranks", _SHARDING)
    if trainer.is_model_parallel:
        _refuse("a device_map over other GPUs than the rank's", "Give each rank the whole model.")
    if isinstance(trainer.optimizer, dpl.WrappedOptimizer):
        _refuse("an optimizer that is wrapped already", "Give it the plain one, which it wraps.")
    if "DPOTrainer" in classes_of_trl(type(trainer)):
        for loss in set(trainer.loss_types).intersection(_DPO_LOSSES_OVER_THE_BATCH):
            _refuse(f"DPO's loss_type {loss!r}", "It is no mean over samples. Use the stock class.")
