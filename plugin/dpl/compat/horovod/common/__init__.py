"""The parts of Horovod's interface that belong to no framework."""
