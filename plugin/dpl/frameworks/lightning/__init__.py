"""Lightning's Trainer on dpl. It needs the extra `dpl[lightning]`."""

from dpl.frameworks.lightning.last_step import SaveOnFailure
from dpl.frameworks.lightning.strategy import DplStrategy

__all__ = ["DplStrategy", "SaveOnFailure"]
