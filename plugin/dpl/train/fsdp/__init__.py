"""Makes a model under torch's `fully_shard` (FSDP2) train as one. FSDP does the sharding."""
