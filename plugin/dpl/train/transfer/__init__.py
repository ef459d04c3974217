"""Moves state between the first rank and the others, for checkpoints and for what they gather."""
