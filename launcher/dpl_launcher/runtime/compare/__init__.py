"""The files through which the runs of `dpl-run --compare` report."""
