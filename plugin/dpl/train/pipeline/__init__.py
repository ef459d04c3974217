"""Pipeline parallelism: one stage of the model on each rank."""
