"""Makes one job of several dpl-runs, where each host has its own."""
