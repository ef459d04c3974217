"""Keeps a checkpoint in one file, which rank 0 alone touches. See docs/guide/checkpoints.md."""
