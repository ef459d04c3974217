"""Training on top of the collectives: the optimizer wrapper, the loader and their helpers."""
