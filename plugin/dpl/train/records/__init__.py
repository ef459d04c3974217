"""Holds what a group remembers of a script, for its checks and for its errors."""
