"""Ends the job on every rank when one rank fails, dies, falls silent or stalls.

The first rank to notice trouble posts a verdict, and every rank reports that one. One thread talks to the store, and
another keeps the deadlines, because a call to the store can outlast its timeout when the link is down.
"""

import faulthandler
import logging
import os
import threading
import time
from contextlib import suppress

import psutil
import torch.distributed as dist

from trainer import activity
from trainer.cluster.health.failure_detection import SILENCE_AFTER_A_LOST_CONNECTION, FailureDetector, Heartbeat
from trainer.cluster.health.guardian import Guardian
from trainer.cluster.health.heartbeats import HeartbeatStore, beat_interval
from trainer.cluster.health.incident import Evidence, Verdict, collect_evidence, write_incident
from trainer.cluster.rendezvous import Meeting, Member, master_address
from trainer.concurrency import Background
from trainer.config.schema import DistributedConfig
from trainer.exiting import exit_at_once
from trainer.storage import Location

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2  # for each of: the store's answer, the evidence, incident.json, and the main thread's unwinding
_GUARDIAN_SECONDS = 6  # after the others have named a frozen rank
_WITNESSES = 8


class Watchdog:
    def __init__(self, meeting: Meeting, me: Member, limits: DistributedConfig, output: Location) -> None:
        self.verdict: Verdict | None = None
        self.groups: list[dist.ProcessGroup] = []
        """Those whose collectives are counted."""
        self._meeting, self._me, self._limits, self._output = meeting, me, limits, output
        self._store = meeting.connect(limits.heartbeat_timeout)
        self._heartbeats = HeartbeatStore(self._store, me.rank, len(meeting.members))
        self.detector = FailureDetector(meeting.members, limits, self._heartbeats.heard)
        self._interval = beat_interval(len(meeting.members), limits.heartbeat_timeout)
        self._neighbours = _local_processes(me, meeting.members)
        # This clock stands still while the process does, so a job that was suspended as a whole goes on.
        self._clock = self._last_contact = self._last_progress = 0.0
        self._progress_mark: object = None
        self._accusation: Verdict | None = None
        self._evidence: dict[int, Evidence] = {}
        self._finishing = self._lost_connection = False
        self._wake, self._decided, self._informed, self._reported, self._stopped = (threading.Event() for _ in range(5))
        self._guardian = None
        if len(meeting.members) > 1:
            last_words = f"Rank {me} was frozen, and has been killed."
            self._guardian = Guardian(limits.heartbeat_timeout + _GUARDIAN_SECONDS, last_words)
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._talk, self._enforce)]
        for thread in self._threads:
            thread.start()

    def accuse(self, verdict: Verdict, *, lost_connection: bool) -> Verdict:
        """Post this rank's own failure, and return the job's verdict: an earlier one, if this failure only follows."""
        if lost_connection:  # most likely the other end has died, which takes a moment to show
            self._lost_connection = True
            self._decided.wait(
                min(SILENCE_AFTER_A_LOST_CONNECTION, self._limits.heartbeat_timeout) + 4 * self._interval + 2
            )
        self._accusation = verdict
        self._wake.set()
        self._decided.wait(_GRACE_SECONDS)
        self._decide(verdict)
        self._reported.wait(3 * _GRACE_SECONDS)
        return self.verdict or verdict

    def expect_departures(self) -> None:
        """The work is done: from now on a rank that exits has not died."""
        self._finishing = True

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()
        if self._guardian:
            self._threads[1].join(_GRACE_SECONDS)
            faulthandler.cancel_dump_traceback_later()
            self._guardian.dismiss()
        self._threads[0].join(_GRACE_SECONDS)

    def heartbeat(self, number: int = 0) -> Heartbeat:
        phase = activity.current()
        if (mark := phase.last_progress) != self._progress_mark:
            self._progress_mark, self._last_progress = mark, self._clock
        return Heartbeat(
            number=number,
            phase=phase.name,
            step=activity.step(),
            done=phase.done,
            is_ordinary=phase.is_ordinary,
            idle_seconds=self._clock - self._last_progress,
            is_waiting=phase.waiting,
            # torch counts a group's collectives, and tells only through this private name.
            collectives=sum(group._get_sequence_number_for_group() for group in self.groups),  # type: ignore[attr-defined]
            lost_connection=self._lost_connection,
        )

    def _talk(self) -> None:
        number = 0
        try:
            while not self._stopped.is_set():
                number += 1
                verdict = self._heartbeats.exchange(self.heartbeat(number), self._clock)
                self._last_contact = self._clock
                if verdict is None and (found := self._find_trouble()):
                    verdict = self._heartbeats.propose(found)
                if verdict:
                    self._decide(verdict)
                    self._exchange_evidence(verdict)
                    return
                self._count_peers_progress()
                self._wake.wait(self._interval)
        except dist.DistError:
            if not self._finishing:
                self._decide(self._dead_neighbour() or self._lost_store("has closed"))
        finally:
            self._informed.set()

    def _find_trouble(self) -> Verdict | None:
        if self._finishing:
            return self._accusation
        stall = self.detector.stall() if self._me.rank == 0 else None
        return self._dead_neighbour() or self.detector.silence(self._last_contact) or self._accusation or stall

    def _count_peers_progress(self) -> None:
        if (phase := activity.current()).shared:
            beats = (beat for rank, (beat, _) in self._heartbeats.heard.items() if rank != self._me.rank)
            phase.done_by_peers = max(phase.done_by_peers, sum(beat.done for beat in beats if beat.phase == phase.name))

    def _dead_neighbour(self) -> Verdict | None:
        # One that the launcher has ended in turn must not be blamed, so the store is always read just before.
        dead = [member.rank for member, process in self._neighbours if _has_ended(process)]
        remedy = "If it logged no error, it was killed: look for the kernel's OOM killer. The same command resumes."
        return self.detector.blame(dead, "died", remedy) if dead else None

    def _lost_store(self, what: str) -> Verdict:
        remedy = f"Its store at {master_address()} {what}. Look at that host's log, which may know more."
        verdict = self.detector.blame([0], "or its launcher died, froze or was cut off from this host", remedy)
        return verdict.model_copy(update={"is_guess": True})

    def _decide(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict
        self._decided.set()

    def _exchange_evidence(self, verdict: Verdict) -> None:
        witnesses = [culprit.rank for culprit in verdict.culprits[:_WITNESSES]] if verdict.is_incident else []
        if self._me.rank in witnesses:
            self._store.set(f"evidence/{self._me.rank}", collect_evidence().model_dump_json())
        deadline = time.monotonic() + _GRACE_SECONDS
        awaited = set(witnesses) if self._writes_incident(verdict) else set()
        awaited -= {member.rank for member, process in self._neighbours if _has_ended(process)}
        while (awaited := awaited - set(self._evidence)) and time.monotonic() < deadline:
            for rank in (rank for rank in awaited if self._store.check([f"evidence/{rank}"])):
                self._evidence[rank] = Evidence.model_validate_json(self._store.get(f"evidence/{rank}"))
            time.sleep(0.05)

    def _writes_incident(self, verdict: Verdict) -> bool:
        """One rank of each host does, since the others' disks may be their own, or be gone."""
        here = [member.rank for member in self._meeting.members if member.is_beside(self._me)]
        innocent = sorted(set(here) - {culprit.rank for culprit in verdict.culprits})
        return verdict.is_incident and self._me.rank == (innocent or here)[0]

    def _enforce(self) -> None:
        limit, last_tick = self._limits.heartbeat_timeout, time.monotonic()
        while not self._decided.wait(self._interval / 2):
            if self._stopped.is_set():
                return
            now = time.monotonic()
            self._clock, last_tick = self._clock + min(now - last_tick, 2 * self._interval), now
            self._show_life()
            if self._clock - self._last_contact > limit + 2 * self._interval:
                self._decide(self._lost_store(f"has not answered for {limit:g} s"))
        verdict = self.verdict
        assert verdict is not None
        self._report(verdict)
        # A rank that has an error of its own is on its way out, and needs the time to part from the others.
        if not self._stopped.wait(_GRACE_SECONDS * (4 if self._accusation else 1)):
            # The main thread is inside a collective or a long call, where no exception can reach it.
            log.error("%s", verdict.message)
            exit_at_once(verdict.exit_status, verdict.message)

    def _show_life(self) -> None:
        if self._guardian:
            self._guardian.reassure()
            # Prints the stacks of a rank that is stuck with the GIL held, which no Python thread could.
            faulthandler.dump_traceback_later(self._limits.heartbeat_timeout + 1, file=2)

    def _report(self, verdict: Verdict) -> None:
        if self._guardian:
            self._guardian.reassure()
            faulthandler.cancel_dump_traceback_later()
        own = {self._me.rank: collect_evidence()} if self._writes_incident(verdict) else None
        self._informed.wait(0 if verdict.is_guess else _GRACE_SECONDS + 0.5)
        if own:
            writing = Background().submit(
                write_incident, self._output, verdict, self._meeting.life, own | self._evidence
            )
            with suppress(TimeoutError):
                writing.result(_GRACE_SECONDS)
        if self._guardian:
            self._guardian.reassure()
        self._reported.set()


def _local_processes(me: Member, members: list[Member]) -> list[tuple[Member, psutil.Process]]:
    """This machine's other ranks, whose death shows at once. Containers may share a name, but not a start time."""
    found = []
    for member in members:
        if member.is_beside(me) and member.pid != os.getpid():
            with suppress(psutil.Error):
                process = psutil.Process(member.pid)
                if process.create_time() == member.started:
                    found.append((member, process))
    return found


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
