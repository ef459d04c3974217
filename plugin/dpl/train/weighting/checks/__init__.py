"""Refuses the losses that dpl cannot weight as one process would. It changes no gradient."""
