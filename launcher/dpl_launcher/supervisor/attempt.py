"""Runs one attempt at a job: starts the ranks, watches them, ends them, and gives the verdict."""

import socket
import time

from dpl_launcher.errors import NO_PROGRAM, LaunchError
from dpl_launcher.ipc.event_loop import EventLoop
from dpl_launcher.ipc.wire import Message
from dpl_launcher.mpiexec.command import remote_shell
from dpl_launcher.plan.job import Job
from dpl_launcher.runtime import deadline_clock
from dpl_launcher.runtime.hosts import is_local
from dpl_launcher.runtime.mpi.library import Mpi
from dpl_launcher.supervisor.commit_store import CommitStore
from dpl_launcher.supervisor.diagnosis import (
    START_FAILURE_STATUS,
    Verdict,
    diagnose,
    find_abort,
    is_follow_on,
    late_ranks,
    with_hidden_errors,
)
from dpl_launcher.supervisor.nodes.leader import Leader
from dpl_launcher.supervisor.profiles import ProfileCollector
from dpl_launcher.supervisor.rank_state import RankState, name_ranks
from dpl_launcher.supervisor.roll_call import RollCall
from dpl_launcher.supervisor.signals import TIMEOUT_STATUS, Interrupts, is_ctrl_c
from dpl_launcher.supervisor.stacks import ANSWER_TIME, ask_for_stacks, describe_late, have_answered
from dpl_launcher.supervisor.stalls import StallMonitor
from dpl_launcher.supervisor.startup.host_check import HostCheck, describe_problems
from dpl_launcher.supervisor.startup.own_ranks import OwnRanks
from dpl_launcher.supervisor.startup.rank_specs import agree
from dpl_launcher.supervisor.streams.output import Output
from dpl_launcher.supervisor.survivors import Survivors

_CHECK_HOSTS_AFTER = 3.0
# After the first failure: time for the true cause to arrive, and for a failed rank's exit hooks.
_SETTLING_TIME = 0.2
_EXIT_HOOK_TIME = 0.5
_TIME_TO_ANSWER = 5.0
_TIME_FOR_A_STEP = 2.0
_TIME_TO_DIE = 15.0
_EXIT_HOOK_TIME_OF_A_FINISHED_JOB = 5.0  # it is not run again


class Attempt:
    def __init__(
        self,
        job: Job,
        mpi: Mpi | None,
        restart_count: int,
        loop: EventLoop,
        output: Output,
        interrupts: Interrupts,
        profiles: ProfileCollector,
        commits: CommitStore,
        leader: Leader | None,
    ) -> None:
        self.ranks = [
            RankState(number, socket.gethostname() if is_local(host) else host)
            for host, numbers in job.blocks
            for number in numbers
        ]
        self.started = False
        self._job = job
        self._mpi = mpi
        self._loop = loop
        self._output = output
        self._interrupts = interrupts
        self._profiles = profiles
        self._commits = commits
        self._leader = leader
        self._stalls = StallMonitor(self.ranks, job.settings, output.say)
        self._roll_call = RollCall(self.ranks, has_mpiexec=mpi is not None)
        self._survivors = Survivors(
            self.ranks, job.settings.save_timeout, lambda: interrupts.grace_left
        )
        self._abort: tuple[int, int, float] | None = None  # rank, code, time
        self._ending = False
        self._has_compared = False  # the steps that --compare needs are over
        self._early_output = b""  # of mpiexec; shown unless we can name the cause ourselves
        self._own = OwnRanks(
            job, mpi, restart_count, loop, output, self.ranks, self._handle, self._from_mpiexec
        )
        self._mpiexec = self._own.starter
        if leader:
            leader.begin_attempt(job, restart_count, self.ranks, self._handle)

    def run(self) -> Verdict:
        verdict, last_step = Verdict(1), []
        try:
            verdict = self._start() or self._watch()
            last_step = self._survivors.outcome(self._obstacle(verdict))
            if self.started:
                self._profiles.read_ledgers(self._loop, self.ranks)
        except LaunchError as error:
            verdict = Verdict(START_FAILURE_STATUS, str(error), may_restart=False)
        finally:
            self._end(verdict)
        if verdict.status == 0:
            verdict = self._interrupts.after_clean_end()
        elif self._all_finished() and not self._interrupts.received:
            last_step = []
        if verdict.report:
            verdict = verdict._replace(report="\n  ".join([verdict.report, *last_step]))
        if verdict.status and verdict.may_restart and self._all_finished():
            remark = "\n  The script had finished on all ranks"
            remark += ", so it is not run again." if self._job.settings.max_restarts else "."
            verdict = verdict._replace(report=verdict.report + remark, may_restart=False)
        if verdict.report and not self._interrupts.received:
            report = with_hidden_errors(verdict.report, self.ranks, self._output.hidden_errors)
            return verdict._replace(report=report)
        return verdict

    def _start(self) -> Verdict | None:
        """Starts the ranks once every host has answered and has what it needs.

        Returns a verdict if that fails.
        """
        if failure := self._wait_for_agents():
            return failure
        problems: dict[str, list[RankState]] = {}
        for rank in self.ranks:
            if rank.ready and "problem" in rank.ready:
                problems.setdefault(rank.ready["problem"], []).append(rank)
        if problems:
            lines = [f"cannot start {name_ranks(group)}: {why}" for why, group in problems.items()]
            is_missing = any(why.startswith(NO_PROGRAM) for why in problems)
            if is_missing and any(program.hosts for program in self._job.settings.programs):
                lines.append("If that is a host, part the hosts after -H by commas, not spaces")
            raise LaunchError("\n  ".join(lines))
        self._output.from_mpiexec(self._early_output)
        self._commits.hand_back(self.ranks[0].send)
        agreement = agree(self._job, self.ranks)
        self._own.start(agreement)
        if self._leader:
            self._leader.start(agreement)
        self.started = True
        self._profiles.begin_attempt()
        self._interrupts.ranks = self.ranks
        return None

    def _wait_for_agents(self) -> Verdict | None:
        began, limit = deadline_clock.now(), self._job.settings.start_timeout or float("inf")
        shell, check = remote_shell(self._job) if self._mpi else None, None
        try:
            while missing := [rank for rank in self.ranks if not rank.ready or rank.is_gone]:
                if verdict := self._interrupts.verdict():
                    return verdict
                waited, status = deadline_clock.now() - began, self._mpiexec.status
                broken = status is not None or any(rank.is_gone for rank in missing)
                in_doubt = (
                    broken or self._early_output or waited > min(_CHECK_HOSTS_AFTER, limit / 3)
                )
                if self._mpi and shell and in_doubt and check is None:
                    remote = {rank.host: None for rank in missing if not is_local(rank.host)}
                    check = HostCheck(self._loop, shell, self._mpi, remote)
                checked = check is None or check.finished
                if waited > limit or (checked and (broken or (check and check.problems))):
                    return self._explain_start(missing, check, timed_out=waited > limit)
                self._loop.run_spell()
                self._output.tick()
        finally:
            if check:
                check.close()
        return None

    def _explain_start(
        self, missing: list[RankState], check: HostCheck | None, timed_out: bool
    ) -> Verdict:
        self._loop.run_once(0)  # to read what mpiexec printed last
        silence = f"did not answer within {self._job.settings.start_timeout:g} s (--start-timeout)"
        problems = check.findings(silence if timed_out else None) if check else {}
        if problems:
            return Verdict(START_FAILURE_STATUS, describe_problems(problems), frozenset(problems))
        self._output.from_mpiexec(self._early_output)
        under = f" under {self._mpi.mpiexec}" if self._mpi else ""
        why = silence if timed_out else f"did not start{under}"
        return Verdict(START_FAILURE_STATUS, f"{name_ranks(missing)} {why}")

    def _watch(self) -> Verdict:
        while True:
            self._loop.run_spell()
            self._pause(any(rank.debugging and not rank.is_gone for rank in self.ranks))
            self._own.console.tick()
            if self._leader:
                self._leader.tick()
            if verdict := self._interrupts.verdict():
                if verdict.status == TIMEOUT_STATUS:
                    return self._with_stacks(verdict, [r for r in self.ranks if not r.is_gone])
                return verdict
            failed = [rank for rank in self.ranks if rank.failed_at]
            if any(map(self._interrupts.explains, failed)):
                # The others may still be saving: they keep their grace period.
                if is_ctrl_c(self._interrupts.received):
                    self._survivors.order(saves=False)
                elif self._have_finished_their_step(failed):
                    self._survivors.order()
                if self._all_gone():
                    return self._interrupts.stopped()
            elif failed:
                # At once, since the order also keeps the others from sending to a dead rank.
                if not self._abort and any(rank.exited or rank.lost for rank in failed):
                    self._survivors.order()
                return self._with_last_step(self._diagnose())
            elif self._all_gone() or self._has_compared:
                return Verdict(0)
            elif self._is_too_late_for_the_script():
                remark = "; the script has not stopped by itself"
                return self._with_last_step(self._interrupts.stopped(remark))
            elif overdue := self._stalls.tick(self._roll_call.tick()):
                verdict = Verdict(1, overdue.report, overdue.lost_hosts)
                return self._with_last_step(self._with_stacks(verdict, overdue.late))

    def _have_finished_their_step(self, stopped: list[RankState]) -> bool:
        """The order to save keeps ranks out of MPI, so it waits until they have ended the step."""
        if any(rank.is_gone for rank in stopped) or len(stopped) == len(self.ranks):
            return True
        return time.monotonic() > min(rank.failed_at or 0 for rank in stopped) + _TIME_FOR_A_STEP

    def _is_too_late_for_the_script(self) -> bool:
        """The rest of the grace period is then for saving the last step."""
        is_training = not any(rank.finalising or rank.is_gone for rank in self.ranks)
        is_unaware = self._survivors.have_notes and not self._survivors.are_stopping
        return self._interrupts.is_running_out() and is_training and is_unaware

    def _obstacle(self, verdict: Verdict) -> str:
        """Says why the ranks have had no time to save their last step, if so."""
        if is_ctrl_c(self._interrupts.received):
            return "Ctrl-C leaves no time for that"
        if self._interrupts.grace_left < 0:
            return "the grace period has ended (--grace-period)"
        return "--timeout leaves no time for that" if verdict.status == TIMEOUT_STATUS else ""

    def _pause(self, paused: bool) -> None:
        if paused != deadline_clock.is_paused():
            deadline_clock.set_paused(paused)
            for rank in self.ranks:
                rank.send("pause", paused=paused)

    def _diagnose(self) -> Verdict:
        """Waits a moment for more reports, then names the rank at fault.

        The first rank to complain is often not the cause.
        """

        def cause_is_known() -> bool:
            own = [rank for rank in self.ranks if rank.failed_at and not is_follow_on(rank)]
            return bool(own) and all(rank.is_gone for rank in own)

        self._loop.run_until(self._all_gone, _SETTLING_TIME)
        self._loop.run_until(
            lambda: self._all_gone() or cause_is_known(), _EXIT_HOOK_TIME - _SETTLING_TIME
        )
        if not cause_is_known():
            self._wait_for_dying_ranks()
        if self._all_finished():
            self._loop.run_until(self._all_gone, _EXIT_HOOK_TIME_OF_A_FINISHED_JOB)
        if all(rank.has_returned or rank.vanished for rank in self.ranks):
            return Verdict(0)  # os._exit(0) at the very end has cut nobody short
        if any(rank.abandoned for rank in self.ranks):
            self._loop.run_until(lambda: self._mpiexec.status is not None, 1)
        if self._abort and self._abort[0] < len(self.ranks):
            caller = self.ranks[self._abort[0]]
            if caller.failed_at:  # otherwise the notice was merely somebody's output
                caller.abort_code = self._abort[1]
                caller.failed_at = min(caller.failed_at, self._abort[2])
        self._collect_stacks(late_ranks(self.ranks))
        return diagnose(self.ranks, self._mpiexec.status)

    def _wait_for_dying_ranks(self) -> None:
        """A process that holds a GPU can be reaped only seconds after its main thread has ended."""

        def all_have_answered() -> bool:
            return all(rank.asked_at is None or rank.is_gone for rank in self.ranks)

        # The first wait is for answers to earlier questions, which may predate the failure.
        self._loop.run_until(all_have_answered, _TIME_TO_ANSWER)
        if all_have_answered():
            self._roll_call.ask()
            self._loop.run_until(all_have_answered, _TIME_TO_ANSWER)
        self._loop.run_until(
            lambda: all(rank.is_gone for rank in self.ranks if rank.is_dying), _TIME_TO_DIE
        )

    def _with_last_step(self, verdict: Verdict) -> Verdict:
        if not verdict.status or self._all_finished():
            return verdict
        is_over = self._interrupts.verdict
        self._survivors.save(self._loop, verdict.lost_hosts, lambda: bool(is_over()))
        # Their other exit hooks have had to wait for that.
        failed = [rank for rank in self.ranks if rank.saved and rank.raised]
        self._loop.run_until(lambda: all(rank.is_gone for rank in failed), _EXIT_HOOK_TIME)
        return verdict

    def _with_stacks(self, verdict: Verdict, ranks: list[RankState]) -> Verdict:
        self._collect_stacks(ranks)
        return verdict._replace(report=f"{verdict.report}\n{describe_late(ranks)}".rstrip())

    def _collect_stacks(self, ranks: list[RankState]) -> None:
        ask_for_stacks(ranks, wake=True)
        self._loop.run_until(lambda: have_answered(ranks), ANSWER_TIME)

    def _end(self, verdict: Verdict) -> None:
        self._ending = True
        self._interrupts.ranks = ()
        deadline_clock.set_paused(False)
        if self._leader:
            self._leader.end_attempt()
        self._own.end(frozenset() if self._leader else verdict.lost_hosts)
        if self._leader:
            self._leader.wait_for_the_end(self._job, verdict.lost_hosts)

    def _all_gone(self) -> bool:
        return all(rank.is_gone for rank in self.ranks)

    def _all_finished(self) -> bool:
        return all(rank.finished for rank in self.ranks)

    def _handle(self, rank: RankState, message: Message) -> None:
        kind = message["kind"]
        if kind == "output":
            if message["stream"] == 2 and (abort := find_abort(message["data"])):
                self._abort = rank.number, abort[1], time.monotonic()
        elif kind == "stalled":
            self._stalls.report(rank.number, message)
        elif kind == "noted":
            self._survivors.have_notes = True
        elif kind == "stopping":
            self._survivors.are_stopping = True
        elif kind == "compared":
            self._has_compared = True
        elif kind == "commit":
            self._commits.receive(message)
        elif kind == "profile":
            self._profiles.receive(rank.number, message["data"])
        elif not self._ending:
            rank.record(message)

    def _from_mpiexec(self, data: bytes) -> None:
        """Shows mpiexec's output until a rank fails.

        After that, its complaints about the ranks that we end are only noise.
        """
        if abort := find_abort(data):
            self._abort = *abort, time.monotonic()
        if self._job.settings.verbose:
            self._output.from_mpiexec(data)
        elif not self.started:
            self._early_output += data
        elif not self._ending and not any(rank.failed_at for rank in self.ranks):
            self._output.from_mpiexec(data)
