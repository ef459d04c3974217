"""Builds training on the collectives. To follow a step, begin with group.py."""
