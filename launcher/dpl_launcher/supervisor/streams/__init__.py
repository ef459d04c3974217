"""Connects the ranks to dpl-run's input, screen and files."""
