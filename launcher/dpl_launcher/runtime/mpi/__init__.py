"""Chooses an MPI and starts it in a rank."""
