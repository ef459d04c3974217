"""Measures where the time goes: for the ledger of --status and --summary, and for timelines."""
