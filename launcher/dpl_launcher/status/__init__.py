"""Implements `dpl-run --status`, which shows the running jobs of this user."""
