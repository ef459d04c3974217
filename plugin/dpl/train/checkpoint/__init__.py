"""Implements dpl.save, dpl.load and dpl.state_dict, and the file format."""
