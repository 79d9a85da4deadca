"""Ends the job on every rank when one rank fails, dies, falls silent or stalls.

The first rank to notice a failure posts a verdict, and every rank reports that one. One thread talks to the store, and
another enforces the deadlines, because a call to the store can outlast its timeout when the link is down.
"""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress

import psutil
import torch.distributed as dist

from trainer.base import activity
from trainer.base.concurrency import Background
from trainer.base.exiting import exit_at_once
from trainer.cluster.health.failure_detection import (
    LOST_CONNECTION_TIMEOUT_SECONDS,
    FailureDetector,
    Heartbeat,
    Transfers,
)
from trainer.cluster.health.guardian import Guardian
from trainer.cluster.health.heartbeats import HeartbeatStore, beat_interval
from trainer.cluster.health.incident import Evidence, Verdict, collect_evidence, write_incident
from trainer.cluster.rendezvous import Member, Rendezvous, master_address
from trainer.config.schema import DistributedConfig
from trainer.status import has_ended
from trainer.storage import Location

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2  # for each of: the store's answer, the evidence, and the main thread's unwinding
_INCIDENT_SECONDS = 5  # a busy disk or a distant object store takes several
_MAX_SUSPECTS = 8


class Watchdog:
    def __init__(self, rendezvous: Rendezvous, me: Member, limits: DistributedConfig, output: Location) -> None:
        self.verdict: Verdict | None = None
        self.groups: list[dist.ProcessGroup] = []
        """The process groups whose collectives are counted."""
        self.transfers: Transfers | None = None
        self.last_actions: list[Callable[[Verdict], None]] = []
        """What this rank still does once the job has failed, the last one first. Each keeps a deadline of its own."""
        self._began = time.time()
        self._rendezvous, self._me, self._limits, self.output = rendezvous, me, limits, output
        self._store = rendezvous.connect(limits.heartbeat_timeout)
        self._heartbeats = HeartbeatStore(self._store, me.rank, len(rendezvous.members))
        self.detector = FailureDetector(rendezvous.members, limits, self._heartbeats.latest)
        self._interval = beat_interval(len(rendezvous.members), limits.heartbeat_timeout)
        self._local_ranks = _local_processes(me, rendezvous.members)
        # This clock stops while the process is stopped, so a job that was suspended as a whole can continue.
        self._clock = self._last_contact = self._last_progress = 0.0
        self._progress_mark: object = None
        self._own_failure: Verdict | None = None
        self._evidence: dict[int, Evidence] = {}
        self._finishing = self._lost_connection = False
        self._wake, self._decided, self._gathered, self._reported, self._stopped = (threading.Event() for _ in range(5))
        self._guardian = None
        if len(rendezvous.members) > 1:
            kill_message = f"Rank {me} was frozen, and has been killed."
            self._guardian = Guardian(limits.heartbeat_timeout, kill_message)
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._beat_loop, self._deadline_loop)]
        for thread in self._threads:
            thread.start()

    def report_failure(self, verdict: Verdict, *, lost_connection: bool) -> Verdict:
        """Post this rank's failure and return the job's verdict, which is an earlier one if this failure follows it."""
        if lost_connection:  # most likely the other end has died, which takes a moment to show
            self._lost_connection = True
            self._decided.wait(
                min(LOST_CONNECTION_TIMEOUT_SECONDS, self._limits.heartbeat_timeout) + 4 * self._interval + 2
            )
        self._own_failure = verdict
        self._wake.set()
        self._decided.wait(_GRACE_SECONDS)
        self._decide(verdict)
        while not self._reported.wait(self._interval) and self._threads[1].is_alive():
            pass
        return self.verdict or verdict

    def run_last_actions(self, verdict: Verdict) -> None:
        while self.last_actions:
            self.last_actions.pop()(verdict)

    def expect_exits(self) -> None:
        """Mark the work as done: from now on, a rank that exits has not failed."""
        self._finishing = True

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()
        if self._guardian:
            self._threads[1].join(_GRACE_SECONDS)
            self._guardian.stop()
        self._threads[0].join(_GRACE_SECONDS)

    def _heartbeat(self, number: int) -> Heartbeat:
        phase = activity.current()
        if (mark := phase.last_progress) != self._progress_mark:
            self._progress_mark, self._last_progress = mark, self._clock
        return Heartbeat(
            number=number,
            phase=phase.name,
            step=activity.step(),
            done=phase.done,
            uses_step_timeout=phase.uses_step_timeout,
            idle_seconds=self._clock - self._last_progress,
            is_waiting=phase.waiting,
            # torch exposes a group's count of collectives only through this private method.
            collectives=sum(group._get_sequence_number_for_group() for group in self.groups),  # type: ignore[attr-defined]
            transfers=self.transfers,
            lost_connection=self._lost_connection,
        )

    def _beat_loop(self) -> None:
        number = 0
        try:
            while not self._stopped.is_set():
                number += 1
                verdict = self._heartbeats.exchange(self._heartbeat(number), self._clock)
                self._last_contact = self._clock
                if verdict is None and (found := self._detect_failure()):
                    verdict = self._heartbeats.propose(found)
                if verdict:
                    self._decide(verdict)
                    self._exchange_evidence(verdict)
                    return
                self._count_peers_progress()
                self._wake.wait(self._interval)
        except dist.DistError:
            if not self._finishing:
                self._decide(self._dead_local_rank() or self._lost_store("has closed"))
        finally:
            self._gathered.set()

    def _detect_failure(self) -> Verdict | None:
        if self._finishing:
            return self._own_failure or self.detector.silence(self._last_contact)
        stall = (self.detector.stall() or self.detector.dead_link()) if self._me.rank == 0 else None
        return self._dead_local_rank() or self.detector.silence(self._last_contact) or self._own_failure or stall

    def _count_peers_progress(self) -> None:
        if (phase := activity.current()).shared:
            beats = (beat for rank, (beat, _) in self._heartbeats.latest.items() if rank != self._me.rank)
            phase.done_by_peers = max(phase.done_by_peers, sum(beat.done for beat in beats if beat.phase == phase.name))

    def _dead_local_rank(self) -> Verdict | None:
        # Callers read the store just before, so that a rank which the launcher killed in response is not blamed.
        dead = [member.rank for member, process in self._local_ranks if has_ended(process)]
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
        suspects = [culprit.rank for culprit in verdict.culprits[:_MAX_SUSPECTS]] if verdict.is_incident else []
        if self._me.rank in suspects:
            self._store.set(f"evidence/{self._me.rank}", collect_evidence().model_dump_json())
        deadline = time.monotonic() + _GRACE_SECONDS
        awaited = set(suspects) if self._writes_incident(verdict) else set()
        awaited -= {member.rank for member, process in self._local_ranks if has_ended(process)}
        while (awaited := awaited - set(self._evidence)) and time.monotonic() < deadline:
            for rank in (rank for rank in awaited if self._store.check([f"evidence/{rank}"])):
                self._evidence[rank] = Evidence.model_validate_json(self._store.get(f"evidence/{rank}"))
            time.sleep(0.05)

    def _writes_incident(self, verdict: Verdict) -> bool:
        """Whether this rank writes incident.json. One per host does, since other hosts' disks may be local, or gone."""
        here = [member.rank for member in self._rendezvous.members if member.shares_host(self._me)]
        healthy = sorted(set(here) - {culprit.rank for culprit in verdict.culprits})
        return verdict.is_incident and self._me.rank == (healthy or here)[0]

    def _deadline_loop(self) -> None:
        limit, last_tick = self._limits.heartbeat_timeout, time.monotonic()
        while not self._decided.wait(self._interval / 2):
            if self._stopped.is_set():
                return
            now = time.monotonic()
            self._clock, last_tick = self._clock + min(now - last_tick, 2 * self._interval), now
            self._keep_alive()
            if self._clock - self._last_contact > limit + 2 * self._interval:
                self._decide(self._lost_store(f"has not answered for {limit:g} s"))
        verdict = self.verdict
        assert verdict is not None
        self._report(verdict)
        # A rank with an error of its own is already unwinding, and needs time to leave the job cleanly.
        if not self._stopped.wait(_GRACE_SECONDS * (4 if self._own_failure else 1)):
            # The main thread is inside a collective or a long call, where no exception can reach it.
            exit_at_once(verdict.exit_status, verdict.message, log_it=True)

    def _keep_alive(self) -> None:
        if self._guardian:
            self._guardian.keep_alive()

    def _report(self, verdict: Verdict) -> None:
        self._keep_alive()
        own = {self._me.rank: collect_evidence()} if self._writes_incident(verdict) else None
        acting = Background().submit(self.run_last_actions, verdict)
        self._gathered.wait(0 if verdict.is_guess else _GRACE_SECONDS + 0.5)
        if own:
            about = (self._rendezvous.attempt_id, self._began, own | self._evidence)
            wait([Background().submit(write_incident, self.output, verdict, *about)], _INCIDENT_SECONDS)
        while True:
            self._keep_alive()
            if wait([acting], self._interval).done:
                break
        self._reported.set()


def _local_processes(me: Member, members: list[Member]) -> list[tuple[Member, psutil.Process]]:
    """The processes of this host's other ranks. The start time is checked, since containers may share a host name."""
    found = []
    for member in members:
        if member.shares_host(me) and member.pid != os.getpid():
            with suppress(psutil.Error):
                process = psutil.Process(member.pid)
                if process.create_time() == member.started:
                    found.append((member, process))
    return found
