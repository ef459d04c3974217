"""Gives each sample its own random draws, and each loader its own order, from the script's seed."""
