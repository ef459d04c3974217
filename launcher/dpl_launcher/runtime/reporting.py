"""Sends a rank's reports to dpl-run, through its agent. Without dpl-run, they go nowhere.

The rank inherits six descriptors from its agent, named in DPL_REPORT: a socket for messages, a
file into which `faulthandler` writes Python stacks, on a crash or when the agent signals, the
clock for deadlines, the pipe of save_orders.py, the socket of stack_requests.py, and the ledger.
"""

import atexit
import contextlib
import faulthandler
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any, NoReturn

from dpl_launcher.ipc.wire import Link, Message, encode
from dpl_launcher.runtime import deadline_clock, env_vars, stack_requests
from dpl_launcher.runtime.accounting.ledger import ledger
from dpl_launcher.runtime.debugging import BreakpointHook

_PEEK = socket.MSG_PEEK | socket.MSG_DONTWAIT

_link: Link | None = None
_orders = -1
_sending = threading.RLock()
_failed = False
_exit_watched = False
_last_exit: tuple[SystemExit, TracebackType] | None = None
_peer_error: BaseException | None = None
_stop = _asks = _is_told = False
_react: Callable[[int], None] | None = None
_replaced_handlers: dict[int, Any] = {}


def stack_signal() -> int:
    """Returns the signal that makes a rank dump its stacks.

    It is no constant, since a world of one imports this on systems without real-time signals.
    """
    return signal.SIGRTMIN + 5


def supervised() -> bool:
    """Tells whether this process is a rank of a job that dpl-run supervises."""
    attach()
    return _link is not None


def orders_descriptor() -> int:
    return _orders


def stalled(late_ranks: list[int], waiting_in: str, seconds: float) -> None:
    """Reports a long wait. The supervisor prints one warning, however many ranks report it."""
    send("stalled", late=list(late_ranks), waiting_in=waiting_in, seconds=seconds)


def schedulers_signals() -> tuple[signal.Signals, ...]:
    """Lists the signals besides SIGTERM by which this job's batch scheduler asks it to stop.

    LSF sends SIGUSR2 at the run limit, and begins bkill and brequeue with SIGINT. SGE sends SIGUSR2
    under -notify. Elsewhere SIGINT is Ctrl-C, and SIGUSR2 is the script's to use.
    """
    if "LSB_JOBID" in os.environ:
        is_interactive = os.environ.get("LSB_INTERACTIVE") == "Y"
        return (signal.SIGUSR2,) if is_interactive else (signal.SIGUSR2, signal.SIGINT)
    return (signal.SIGUSR2,) if {"PE_HOSTFILE", "SGE_TASK_ID"} & os.environ.keys() else ()


def catch_stop_signals(react: Callable[[int], None] | None = None) -> None:
    """Notes such signals from now on. `react` gets those for which the script has no handler."""
    global _react
    _react = react or _react
    for number in (signal.SIGTERM, signal.SIGUSR1, *schedulers_signals()):
        _catch_stop_signal(number)


def had_stop_signal() -> bool:
    global _stop
    held_back = encode("stop")  # how the agent says that it is holding back a SIGTERM
    with contextlib.suppress(BlockingIOError):
        if _link and _link.socket.recv(len(held_back), _PEEK) == held_back:
            _stop = True
    return _stop


def stop_requested() -> bool:
    """Tells the script whether this rank has had a signal to stop. It catches them from now on."""
    global _asks
    if not _asks:
        _asks = True
        catch_stop_signals()
        had_stop_signal()
    return _stop


def note_script_is_told() -> None:
    """Notes that the script knows of a signal to some rank, and so is about to stop by itself."""
    global _stop, _is_told
    if not _is_told:
        send("stopping")
    _stop = _is_told = True


def script_asks() -> bool:
    return _asks


def script_is_told() -> bool:
    return _is_told


def profile(events: list[dict[str, Any]], unfinished: list[dict[str, Any]]) -> None:
    """Sends the supervisor new events for the timeline, and those that are still under way."""
    if supervised():
        send("profile", json.dumps({"events": events, "unfinished": unfinished}).encode())


def send(kind: str, data: bytes = b"", **fields: Any) -> None:
    attach()
    if _link is not None:
        with _sending:
            _link.send(kind, data, **fields)


def _receive(kind: str) -> Message:
    """Waits for the answer to a request."""
    global _stop
    while _link and (messages := _link.receive()) is not None:
        _stop |= any(message["kind"] == "stop" for message in messages)
        if answers := [message for message in messages if message["kind"] == kind]:
            return answers[-1]
    return {"kind": kind, "data": b""}


def note_peer_error(error: BaseException | None) -> None:
    """Notes that the loss of another rank has ended this one's communication, or no longer has."""
    global _peer_error
    _peer_error = error


def has_failed() -> bool:
    """Tells whether this rank is ending with an error.

    Then its exit hooks should wait for nobody.
    """
    if _exit_watched:
        last_status = exit_status(_last_exit[0]) if _last_exit else 0
        return bool(last_status or hasattr(sys, "last_value") or sys.exception())
    return _failed


def watch_exit() -> None:
    """Lets `has_failed` answer at exit without dpl-run, by the last exception or `sys.exit`."""
    global _exit_watched
    if not supervised():
        _exit_watched, sys.exit = True, _remember_exit


def exit_status(error: BaseException) -> int:
    if not isinstance(error, SystemExit):
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    if isinstance(error.code, int | None):
        return (error.code or 0) & 0xFF or int(bool(error.code))  # exit(256) is no success
    return 1


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def report_exception(error: BaseException, status: int) -> None:
    """Reports what ends this rank: an uncaught exception, or SystemExit with any status."""
    global _failed
    _failed = status != 0
    # torch's handler raises when a loader worker has died, and would cut this report short.
    with contextlib.suppress(ValueError):  # only the main thread can set a handler
        if _failed and callable(signal.getsignal(signal.SIGCHLD)):
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    flush_output()
    send("raised", **_describe(error, status))


def prepared_report(error: BaseException, status: int) -> tuple[int, bytes] | None:
    """Returns a descriptor, and the bytes that report the error once written there.

    That is for code which must do without Python. Without dpl-run, it returns None.
    """
    attach()
    if _link is None:
        return None
    return (_link.socket.fileno(), encode("raised", **_describe(error, status)))


def _describe(error: BaseException, status: int) -> dict[str, Any]:
    import traceback

    # A wrapper such as Hydra's prints an exception and then exits. The exception says who failed.
    behind = _exception_behind(error) if isinstance(error, SystemExit) and status else None
    cause = behind or error
    ours = [k.__name__ for k in type(cause).__mro__ if k.__module__.partition(".")[0] == "dpl"]
    return dict(
        status=status,
        classes=[f"{kind.__module__}.{kind.__name__}" for kind in type(error).__mro__],
        dpl_classes=ours,
        message=str(error.code) if isinstance(error, SystemExit) else "",
        blames=[int(rank) for rank in getattr(cause, "ranks", ())] if ours else [],
        summary="".join(traceback.format_exception_only(cause)).rstrip(),
        traceback="".join(traceback.format_exception(error)).rstrip(),
        frames=_frames(error),
        frames_behind=_frames(behind) if behind else None,
    )


def _exception_behind(error: BaseException | None) -> BaseException | None:
    while isinstance(error, SystemExit):
        error = error.__context__
    return error or _peer_error


def _frames(error: BaseException) -> list[tuple[str, int]]:
    import traceback

    return [(f.f_code.co_filename, line) for f, line in traceback.walk_tb(error.__traceback__)]


def attach(by_runner: bool = False) -> None:
    """Takes over the report channel, if this process inherited one. Its children get none."""
    global _link, _orders
    address = os.environ.pop(env_vars.REPORT, None)
    if address is None:
        return
    channel, inode, stacks, clock, _orders, requests, accounts = map(int, address.split(":"))
    try:
        if os.fstat(channel).st_ino != inode:  # a wrapper closed it, and the number was reused
            return
    except OSError:
        return
    for descriptor in (channel, stacks, _orders, requests):
        os.set_inheritable(descriptor, False)
    _link = Link(socket.socket(fileno=channel))
    deadline_clock.follow(clock)
    os.close(clock)
    ledger.share(accounts)
    os.close(accounts)
    stack_requests.answer_on(requests)
    sys.breakpointhook = BreakpointHook(send, _receive)
    faulthandler.enable(stacks)
    faulthandler.register(stack_signal(), stacks)
    _catch_stop_signal(signal.SIGUSR1)
    _keep_multiprocessing_files_in(os.environ.pop(env_vars.SCRATCH))
    if not by_runner:  # below a wrapper script, or in another interpreter
        sys.excepthook = _report_uncaught
        sys.exit = _remember_exit
    # Registered as shutdown begins, the hook runs before all others, which may wait for peers.
    vars(threading)["_register_atexit"](atexit.register, _report_end)
    send("attached", pid=os.getpid())


def _report_uncaught(
    kind: type[BaseException], error: BaseException, trace: TracebackType | None
) -> None:
    if _link is None:
        sys.__excepthook__(kind, error, trace)
    elif not _failed:
        report_exception(error, exit_status(error))


def _report_end() -> None:
    # If the outermost frame never got past the call, nothing has caught the SystemExit.
    if _last_exit and _last_exit[1].tb_frame.f_lasti == _last_exit[1].tb_lasti:
        error, trace = _last_exit
        report_exception(error.with_traceback(trace), exit_status(error))
    ledger.note_usage()
    send("finalising")


def _remember_exit(code: str | int | None = None, /) -> NoReturn:
    """Stands in for `sys.exit`, whose status an exit hook cannot otherwise learn."""
    global _last_exit
    frame: FrameType | None = sys._getframe(1)
    trace = None
    while frame:
        trace = TracebackType(trace, frame, frame.f_lasti, frame.f_lineno)
        frame = frame.f_back
    if trace and threading.current_thread() is threading.main_thread():
        _last_exit = SystemExit(code), trace
        _last_exit[0].__context__ = sys.exception()
    raise SystemExit(code)


def _keep_multiprocessing_files_in(folder: str) -> None:
    """Has multiprocessing keep its temporary files in `folder`, which the agent removes.

    Loader workers would otherwise make a folder that a kill leaves behind.
    """
    import multiprocessing

    getattr(multiprocessing.current_process(), "_config", {}).setdefault("tempdir", folder)


def _catch_stop_signal(number: int) -> None:
    if number not in _replaced_handlers and threading.current_thread() is threading.main_thread():
        _replaced_handlers[number] = signal.signal(number, _note_stop) or signal.SIG_DFL


def _note_stop(number: int, frame: FrameType | None) -> None:
    global _stop
    _stop = True
    earlier = _replaced_handlers.get(number)
    if callable(earlier) and earlier is not signal.default_int_handler:
        earlier(number, frame)
    # A later handler of the script's may have called this one.
    elif _react and earlier != signal.SIG_IGN and signal.getsignal(number) is _note_stop:
        _react(number)


def release_stop_signals() -> None:
    for number, handler in _replaced_handlers.items():
        if signal.getsignal(number) is _note_stop:
            signal.signal(number, handler)
    _replaced_handlers.clear()


def _detach_forked_child() -> None:
    """Closes the channel and restores the signal handlers in a forked child.

    A child is no rank: it reports nothing, and `Process.terminate` must still end it.
    """
    global _link, _asks, _react
    release_stop_signals()
    _asks, _react = False, None
    if _link is not None:
        _link.socket.close()
        _link = None
        faulthandler.disable()


os.register_at_fork(after_in_child=_detach_forked_child)
