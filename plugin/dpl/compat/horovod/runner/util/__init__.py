"""Helpers of Horovod's launcher that scripts have come to use."""
