"""Says how much each rank counts, in a backward pass and in an average."""
