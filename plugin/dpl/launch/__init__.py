"""Runs a function on the ranks of a new job, for `dpl.run` and `horovod.run`.

    caller ── dpl_launcher.for_caller, which is dpl-run ── ... ── task.py, on each rank

The call and its results pass through a temporary folder, and the job's output through relay.py.
"""
