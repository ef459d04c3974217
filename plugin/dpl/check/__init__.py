"""The ranks' side of `dpl-run --check`."""
