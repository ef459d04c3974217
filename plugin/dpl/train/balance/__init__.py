"""Implements a loader's balance=True, under which the shares follow the ranks' speeds."""
