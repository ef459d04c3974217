"""Runs `dpl-run --compare`: starts the runs, and judges what they have recorded."""
