"""Looks inside samples, batches and results, whatever containers they use."""
