"""Implements save_on_failure, and keeps a job from ending before its checkpoints are whole.

last_step.py       notes each step, and holds the next update back during a rescue
stop_requests.py   ends the script between two steps, after a signal
ending.py          starts a rescue: on dpl-run's order, or at exit
rescue.py          offers this rank's step, and writes its part
rendezvous.py      where the survivors' offers and their decision lie
decision.py        which step they save, if any
"""
