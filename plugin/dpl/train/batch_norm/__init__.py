"""Gives batch norm the statistics of the whole batch, on all ranks."""

from dpl.train.batch_norm.layers import SyncBatchNorm, convert_sync_batchnorm

__all__ = ["SyncBatchNorm", "convert_sync_batchnorm"]  # users' pickles name the class here
