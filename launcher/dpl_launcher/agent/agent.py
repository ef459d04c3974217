"""Runs one rank as its child: starts it, relays its messages, reports its end and cleans up.

    supervisor -> agent    prepare, commit, start, stdin, unread, credit, signal, terminate, stack,
                           status, pause, ping, save, end, and the answers to the rank's debugger
    agent -> supervisor    ready, output, stdin (wants more), unread, stopped, stack, status,
                           ledger, pong, exited, abandoned, and whatever the rank itself reports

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

from dpl_launcher.agent import mpi_failure, scratch
from dpl_launcher.agent.preparation import prepare
from dpl_launcher.agent.rank_input import RankInput
from dpl_launcher.agent.rank_output import RankOutput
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
        self._daemons_name = process_tree.look_at(daemon)[0]
        self._scratch_choices = scratch_choices
        self._environ = dict(os.environ)
        self._files_to_remove: set[str] = set()
        self._daemons_files: set[str] = set()
        self._loop = EventLoop()
        self._program: tuple[str, list[str]] = ("", [])
        self._rank: RankProcess | None = None
        self._running = False
        self._ending = False
        self._cut_off = False
        self._input: RankInput | None = None
        self._outputs: dict[int, RankOutput] = {}
        self._terminate_by: float | None = None
        self._joining = False  # the rank is inside MPI_Init
        self._older_files: set[str] = set()
        self._can_save = False  # the rank listens for the order, and has not answered it yet

    def serve(self, lifeline: int) -> None:
        process_tree.die_with_parent(signal.SIGCONT)  # a stopped agent must wake to clean up
        self._loop.watch(self._supervisor.socket.fileno(), self._receive)
        self._loop.watch(lifeline, partial(self._abandoned, lifeline))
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
            self._outputs.clear()  # what its children say of its death is only noise
            os.kill(rank.pid, signal.SIGKILL)
        process_tree.end_descendants(patience=0.02)
        cleanup.remove(self._files_to_remove | self._daemons_files)
        # The rank or the daemon may have died too soon for us to see which files are its own.
        if self._rank and (self._joining or process_tree.look_at(self._daemon)[1] == "gone"):
            cleanup.remove_unused(cleanup.all_mpi_files() - self._older_files)
        for pid in (os.getppid(), self._daemon):  # a stopped one would stay for ever
            if process_tree.look_at(pid)[1] == "stopped":
                process_tree.resume(pid)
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
            self._loop.forget(self._supervisor.socket.fileno())
            self._save_without_supervisor()
        for message in messages or ():
            if message["kind"] == "prepare":
                self._supervisor.send("ready", **self._prepare(message))
            elif message["kind"] == "commit":
                self._store_commit(message["data"])
            elif message["kind"] == "start":
                self._start(message)
            elif message["kind"] == "ping":
                self._tell_of_daemon()
            elif message["kind"] == "end":
                self._ending = True
            elif self._rank:
                self._pass_on(message, self._rank)

    def _save_without_supervisor(self) -> None:
        """Its host may be the one that is lost, and a later job can go on from this step."""
        if self._rank and self._can_save:
            seconds = env_vars.save_timeout(self._environ)
            self._rank.order_save([], seconds)
            self._loop.run_until(lambda: not (self._can_save and self._running), seconds)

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
        self._older_files = cleanup.all_mpi_files()
        try:
            rank = self._rank = RankProcess(
                *self._program, environ, spec["cpus"], spec["terminals"], spec["reads_stdin"]
            )
        except OSError as error:
            problem = process_tree.why_no_process(error)
            self._supervisor.send("exited", code=126, stack="", not_started=problem)
            return
        self._running = True
        for stream, fd in rank.outputs.items():
            send = partial(self._supervisor.send, "output", stream=stream)
            self._outputs[stream] = RankOutput(self._loop, fd, send)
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
            self._supervisor.send("stack", **self._whereabouts(rank, message["wake"]))
        elif message["kind"] == "status":
            self._send_status(rank)
        elif message["kind"] == "save" and self._running:
            rank.order_save(message["missing"], message["seconds"])
        elif message["kind"] == "credit":
            self._outputs[message["stream"]].add_credit(message["size"])
        elif message["kind"] == "stdin" and self._input:
            self._input.feed(message["data"])
        elif message["kind"] == "unread" and self._input:
            self._supervisor.send("unread", self._input.take_back_line())
        elif message["kind"] == "pause":
            deadline_clock.set_paused(message["paused"])
        elif message["kind"] in ("turn", "line", "closed"):
            rank.link.send(**message)

    def _whereabouts(self, rank: RankProcess, wake: bool) -> dict[str, Any]:
        stopped = rank.stopped
        held_back = any(output.is_held_back for output in self._outputs.values())
        stack = rank.python_stack(wake, is_writing=held_back)
        return {"stack": stack, "stopped": stopped, "held_back": held_back}

    def _send_status(self, rank: RankProcess) -> None:
        whereabouts = self._whereabouts(rank, wake=False)
        self._supervisor.send(
            "status",
            **whereabouts,
            exited=not self._running,
            ledger=rank.read_ledger(),
            memory=rank.resident_memory(),
        )

    def _terminate_when_due(self) -> None:
        """Sends a delayed SIGTERM once the script can catch it, or the delay is over.

        Sent at once, it would kill a script before its first should_stop().
        """
        rank, deadline = self._rank, self._terminate_by
        if rank and deadline and (time.monotonic() > deadline or not rank.may_yet_catch_sigterm()):
            self._terminate_by = None
            if self._running:
                rank.signal(signal.SIGTERM, whole_group=False)

    def _relay_all_output(self, last_words: bool = True) -> None:
        for output in self._outputs.values():
            output.flush(last_words)

    def _tell_of_daemon(self) -> None:
        state = process_tree.look_at(self._daemon)[1]
        # A process that has a GPU can be reaped only seconds after its main thread has ended.
        rank = self._rank if self._running else None
        is_dying = rank is not None and process_tree.look_at(rank.pid)[1] == "gone"
        self._supervisor.send("pong", daemon=self._daemons_name, state=state, is_dying=is_dying)

    def _why_mpi_failed(self) -> dict[str, Any]:
        if not self._joining:
            return {}
        return {
            "mpi_failure": mpi_failure.explain(b"\n".join(o.tail for o in self._outputs.values()))
        }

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
                elif report["kind"] == "joining":
                    self._joining = True
                elif report["kind"] == "joined":
                    self._joining = False
                    self._files_to_remove.update(report.pop("segments"))
                    self._note_files()
                elif report["kind"] == "raised":
                    self._note_files()
                elif report["kind"] in ("can_save", "saved"):
                    self._can_save = report["kind"] == "can_save"
                elif report["kind"] == "finalising":  # a wrapper script may have more to do
                    report["is_last"] = rank.python_pid == rank.pid
                self._relay_all_output(last_words=report["kind"] == "raised")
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
            if ending["code"]:  # MPI ends a rank whose daemon is gone
                self._tell_of_daemon()
            self._supervisor.send("exited", **ending, **self._why_mpi_failed())
            if ending["code"] == 0:
                process_tree.wait_for_descendants(0.2)  # a `tee` may still be writing
        elif rank.stopped != was_stopped:
            self._supervisor.send("stopped", stopped=rank.stopped)

    def _abandoned(self, lifeline: int) -> None:
        """Freezes the rank and ends the agent, since mpiexec has killed the shim.

        MPI_Abort may return, and counts on a prompt kill. But mpiexec also ends all ranks when it
        loses one host, so a rank that can save is kept for the supervisor's order.
        """
        self._loop.forget(lifeline)
        if self._rank and self._running and not self._rank.is_saving:
            self._rank.freeze()
            self._relay_reports(self._rank)
        self._relay_all_output()
        if self._rank:  # for --summary, since the supervisor may come too late to ask
            self._supervisor.send("ledger", ledger=self._rank.read_ledger())
        self._supervisor.send("abandoned", **self._why_mpi_failed())
        self._ending |= not (self._can_save and self._running)

    def _note_files(self) -> None:
        self._daemons_files = self._daemons_files or cleanup.hydra_files(self._daemon)
        if self._rank and self._running:
            self._files_to_remove |= cleanup.mpi_segments(self._rank.python_pid or self._rank.pid)
