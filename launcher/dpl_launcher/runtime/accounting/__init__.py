"""Accounts for the time of each rank, for --status and --summary."""
