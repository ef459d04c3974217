"""The backend that `torch.distributed.init_process_group("dpl")` selects."""
