"""Checks that the ranks read the same data, and that they combine what they evaluate."""
