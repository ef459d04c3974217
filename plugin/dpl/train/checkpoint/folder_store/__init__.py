"""Keeps checkpoints in a folder, to which all ranks write. See docs/guide/checkpointer.md.

No rank communicates while it writes, so the survivors of a failure save in the same way.
Importing torch.distributed.checkpoint takes a second, so storage.py, reading.py and finding.py are
imported only once they are needed.
"""
