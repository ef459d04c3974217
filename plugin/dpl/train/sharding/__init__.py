"""shard=True: each rank keeps the optimizer state of, and updates, its own part of the weights."""
