"""Communication: the engine, its backends and the collectives built on them."""
