"""Gives the agent a rank's Python stacks, without disturbing the script.

A signal can dump the stacks too, even if the interpreter hangs. But it cuts system calls short, and
it reads frames while they change, which can crash a healthy process. So a job that is to go on is
first asked here, where a thread sleeps until it is asked, and then dumps while it holds the GIL.
"""

import _thread
import contextlib
import faulthandler
import os
import select
import signal
import socket

from dpl_launcher.runtime.accounting.ledger import ledger
from dpl_launcher.runtime.anonymous_file import anonymous_file

_LONGEST_ANSWER = 1 << 16
_TIME_TO_ANSWER = 0.5


def make_channel() -> tuple[socket.socket, int]:
    """Returns the agent's end, and the descriptor that the rank inherits."""
    agents_end, ranks_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    agents_end.setblocking(False)
    return agents_end, ranks_end.detach()


def ask(channel: socket.socket) -> str:
    """Returns the rank's dump, or "" if its interpreter does not answer in time."""
    with contextlib.suppress(OSError):
        while channel.recv(_LONGEST_ANSWER):  # answers that came too late
            pass
    with contextlib.suppress(OSError):
        channel.send(b"?", socket.MSG_NOSIGNAL)
        select.select([channel], [], [], _TIME_TO_ANSWER)
        return channel.recv(_LONGEST_ANSWER).decode(errors="replace")
    return ""


def answer_on(descriptor: int) -> None:
    """Starts the thread. `threading` does not list it, so no script will wait for it."""
    with contextlib.suppress(RuntimeError):  # at the limit on threads, the signal must do
        _thread.start_new_thread(_keep_answering, (descriptor,))


def _keep_answering(descriptor: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # they are for the script
    with contextlib.suppress(OSError):
        while os.read(descriptor, 1):
            ledger.note_usage()
            with open(anonymous_file("dpl-stacks"), "rb", buffering=0) as dump:
                faulthandler.dump_traceback(dump.fileno())
                dump.seek(0)
                os.write(descriptor, dump.read()[-_LONGEST_ANSWER:])  # the main thread comes last
