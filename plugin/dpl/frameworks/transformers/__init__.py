"""Hugging Face's Trainer on dpl. It needs the extra `dpl[transformers]`."""

from dpl.frameworks.transformers.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
