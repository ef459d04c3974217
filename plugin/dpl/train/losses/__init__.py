"""Reads from autograd's graph what a loss is a mean or a sum over. It changes no gradient."""
