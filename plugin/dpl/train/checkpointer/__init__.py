"""Implements dpl.Checkpointer. docs/checkpointer.md states the format of its folder.

    objects --snapshot--> entries --division--> this rank's items --saving--> its file
                                                                    the first rank commits

No rank communicates while it writes, so the survivors of a failure save in the same way.
"""
