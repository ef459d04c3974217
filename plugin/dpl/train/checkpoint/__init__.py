"""Implements dpl.save, dpl.load, dpl.state_dict and dpl.Checkpointer.

    objects --state.py--> entries --comparison.py--> file_store/ or folder_store/
    objects <--restore.py-- outlines of `StoredTensor`s <--/

on_failure/ has the survivors of a failure, or of a request to stop, write to the folder store.
"""
