from dpl.train.history import DIFFERENT_BATCHES, SKIPPED_PASS

__all__ = ["DIFFERENT_BATCHES", "SKIPPED_PASS"]
