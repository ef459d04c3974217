"""Lets ranks without data take part in the calls of those that have some."""
