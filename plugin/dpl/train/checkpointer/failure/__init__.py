"""Saves what can be saved when a job ends or fails."""
