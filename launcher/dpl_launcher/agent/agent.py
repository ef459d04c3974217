"""Runs one rank as its child: starts it, relays its messages, reports its end and cleans up.

    supervisor -> agent    prepare, commit, start, stdin, unread, signal, terminate, stack, pause,
                           end, and the answers to the rank's debugger
    agent -> supervisor    ready, output, stdin (wants more), unread, stopped, stack, exited,
                           abandoned, and whatever the rank itself reports

The agent stays until the supervisor ends the job, so mpiexec never sees a rank fail and never
starts killing on its own.
"""

import contextlib
import os
import select
import signal
import time
from functools import partial
from typing import Any

from dpl_launcher.agent import scratch
from dpl_launcher.agent.preparation import prepare
from dpl_launcher.agent.rank_input import RankInput
from dpl_launcher.agent.rank_process import RankProcess
from dpl_launcher.errors import LaunchError
from dpl_launcher.ipc import auth, cleanup, process_tree
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Link, Message
from dpl_launcher.runtime import deadline_clock, env_vars


class Agent:
    def __init__(
        self, supervisor: Link, launched_size: int, daemon: int, scratch_choices: list[str]
    ) -> None:
        self._supervisor = supervisor
        self._launched_size = launched_size
        self._daemon = daemon
        self._scratch_choices = scratch_choices
        self._environ = dict(os.environ)
        self._files_to_remove: set[str] = set()
        self._loop = EventLoop()
        self._program: tuple[str, list[str]] = ("", [])
        self._rank: RankProcess | None = None
        self._running = False
        self._ending = False
        self._cut_off = False
        self._input: RankInput | None = None
        self._terminate_by: float | None = None

    def serve(self, lifeline: int) -> None:
        self._loop.watch(self._supervisor.socket.fileno(), self._receive)
        self._loop.watch(lifeline, self._abandoned)
        self._loop.on_signal(signal.SIGCHLD, lambda _: self._check_rank())
        # A program that starts MPI by itself does not tell us, so look a few times.
        next_look, interval = time.monotonic(), 0.25
        while not self._ending:
            self._loop.run_once(
                0.05 if self._terminate_by else max(0, next_look - time.monotonic())
            )
            self._terminate_when_due()
            if time.monotonic() >= next_look:
                self._note_files()
                next_look, interval = time.monotonic() + interval, min(interval * 1.5, 60)

    def clean_up(self) -> None:
        rank = self._rank if self._running else None
        if rank:
            rank.freeze()  # or it could make a file between our last look and its death
        self._note_files()
        if rank:
            self._relay_all_output()
            rank.outputs.clear()  # what its children say of its death is only noise
            os.kill(rank.pid, signal.SIGKILL)
        process_tree.end_descendants(patience=0.02)
        cleanup.remove(self._files_to_remove)
        if self._cut_off:  # the daemon would wait for mpiexec, which it cannot reach either
            with contextlib.suppress(OSError):
                os.kill(self._daemon, signal.SIGKILL)
        self._relay_all_output()
        self._supervisor.socket.close()

    def _receive(self) -> None:
        messages = self._supervisor.receive()
        if messages is None:
            self._ending = True
            self._cut_off = self._supervisor.timed_out
        for message in messages or ():
            if message["kind"] == "prepare":
                self._supervisor.send("ready", **self._prepare(message))
            elif message["kind"] == "commit":
                self._store_commit(message["data"])
            elif message["kind"] == "start":
                self._start(message)
            elif message["kind"] == "end":
                self._ending = True
            elif self._rank:
                self._pass_on(message, self._rank)

    def _prepare(self, spec: Message) -> dict[str, Any]:
        auth.give_up_after(self._supervisor.socket, spec["silence_limit"])
        try:
            self._environ, self._program, survey = prepare(spec, self._environ, self._launched_size)
            self._make_scratch_folder()
        except LaunchError as error:
            return {"problem": str(error)}
        return survey

    def _make_scratch_folder(self) -> None:
        """Makes the rank's temporary folder.

        Call it only once the supervisor knows this agent: it kills the others without waiting for
        them to clean up.
        """
        folder = scratch.make_folder(self._scratch_choices)
        self._files_to_remove.add(folder)
        self._environ[env_vars.SCRATCH] = folder

    def _store_commit(self, piece: bytes) -> None:
        path = os.path.join(self._environ[env_vars.SCRATCH], "commit")
        try:
            with open(path, "ab") as file:
                file.write(piece)
        except OSError as error:
            raise LaunchError(f"cannot write {path}: {error.strerror}") from None
        self._environ[env_vars.LAST_COMMIT] = path

    def _start(self, spec: Message) -> None:
        environ = spec["defaults"] | self._environ | spec["environment"]
        # From a torchrun above dpl-run. With it, torch would wait for a store that nobody hosts.
        environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)
        rank = self._rank = RankProcess(
            *self._program, environ, spec["cpus"], spec["terminals"], spec["reads_stdin"]
        )
        self._running = True
        for stream, fd in rank.outputs.items():
            self._loop.watch(fd, partial(self._relay_output, rank, stream))
        self._loop.watch(rank.link.socket.fileno(), partial(self._relay_reports, rank))
        if rank.stdin is not None:
            self._input = RankInput(self._loop, rank.stdin, partial(self._supervisor.send, "stdin"))

    def _pass_on(self, message: Message, rank: RankProcess) -> None:
        if message["kind"] == "signal" and self._running:
            rank.signal(signal.Signals[message["name"]], message["whole_group"])
        elif message["kind"] == "terminate":
            rank.link.send("stop")
            self._terminate_by = self._terminate_by or time.monotonic() + message["hold"]
        elif message["kind"] == "stack":
            stopped = rank.stopped
            stack = rank.python_stack(message["wake"]) if self._running else ""
            self._supervisor.send("stack", stack=stack, stopped=stopped)
        elif message["kind"] == "stdin" and self._input:
            self._input.feed(message["data"])
        elif message["kind"] == "unread" and self._input:
            self._supervisor.send("unread", self._input.take_back_line())
        elif message["kind"] == "pause":
            deadline_clock.set_paused(message["paused"])
        elif message["kind"] in ("turn", "line", "closed"):
            rank.link.send(**message)

    def _terminate_when_due(self) -> None:
        """Sends a delayed SIGTERM once the script can catch it, or the delay is over.

        Sent at once, it would kill a script before its first should_stop().
        """
        rank, deadline = self._rank, self._terminate_by
        if rank and deadline and (time.monotonic() > deadline or not rank.may_yet_catch_sigterm()):
            self._terminate_by = None
            if self._running:
                rank.signal(signal.SIGTERM, whole_group=False)

    def _relay_output(self, rank: RankProcess, stream: int) -> bool:
        """Sends the rank's waiting output to the supervisor, and returns whether there was any."""
        try:
            data = os.read(rank.outputs[stream], 1 << 16)
        except BlockingIOError:
            return False
        except OSError:  # how a terminal says that its last writer is gone
            data = b""
        if data:
            self._supervisor.send("output", data, stream=stream)
        else:
            self._loop.forget(rank.outputs.pop(stream))
        return bool(data)

    def _relay_all_output(self) -> None:
        if self._rank:
            for stream in list(self._rank.outputs):
                for _ in range(64):  # a child may go on writing for ever
                    if not self._relay_output(self._rank, stream):
                        break

    def _relay_reports(self, rank: RankProcess) -> None:
        connection = rank.link.socket
        while select.select([connection], [], [], 0)[0]:
            reports = rank.link.receive()
            if reports is None:
                self._loop.forget(connection.fileno())
                return
            for report in reports:
                if report["kind"] == "attached":
                    rank.python_pid = report["pid"]
                elif report["kind"] == "joined":
                    self._files_to_remove.update(report.pop("segments"))
                    self._note_files()
                elif report["kind"] == "raised":
                    self._note_files()
                self._relay_all_output()
                self._supervisor.send(**report)

    def _check_rank(self) -> None:
        rank = self._rank
        if rank is None:
            return
        was_stopped = rank.stopped
        ending = rank.poll()
        if ending is not None:
            self._running = False
            self._relay_reports(rank)
            self._relay_all_output()
            self._supervisor.send("exited", **ending)
            if ending["code"] == 0:
                process_tree.wait_for_descendants(0.2)  # a `tee` may still be writing
        elif rank.stopped != was_stopped:
            self._supervisor.send("stopped", stopped=rank.stopped)

    def _abandoned(self) -> None:
        """Freezes the rank and ends the agent, since mpiexec has killed the shim.

        MPI_Abort may return, and counts on a prompt kill.
        """
        if self._rank and self._running:
            self._rank.freeze()
        self._relay_all_output()
        self._supervisor.send("abandoned")
        self._ending = True

    def _note_files(self) -> None:
        self._files_to_remove |= cleanup.hydra_files(self._daemon)
        if self._rank and self._running:
            self._files_to_remove |= cleanup.mpi_segments(self._rank.python_pid or self._rank.pid)
