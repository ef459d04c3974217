"""Other libraries' interfaces on top of dpl: Horovod and torch.distributed."""
