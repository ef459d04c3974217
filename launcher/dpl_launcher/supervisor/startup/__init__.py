"""Starts the ranks, and lets their agents connect."""
