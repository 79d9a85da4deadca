"""Ends the job on every rank when one rank fails, dies, falls silent or stalls.

Each rank writes a heartbeat to the store. Rank 0 reads them all and the others read rank 0's, so the traffic grows
linearly. The first rank to notice trouble posts a verdict, and every rank reports that one.
"""

import logging
import os
import threading
import time
from contextlib import suppress

import psutil
from pydantic import BaseModel
from torch.distributed import DistError, Store

from trainer import activity
from trainer.cluster.rendezvous import Meeting, Member, master_address
from trainer.config.schema import DistributedConfig

log = logging.getLogger(__name__)

_GRACE_SECONDS = 5  # for the main thread to notice a verdict and unwind, before the process is ended for it
_STORE_SECONDS = 2  # that the main thread waits for the store while it reports a failure


class Verdict(BaseModel):
    culprit: int
    message: str
    cause: str | None = None
    """The culprit's own error, if it lived to raise one."""
    exit_status: int = 1


class Heartbeat(BaseModel):
    number: int
    phase: str
    done: int


class Watchdog:
    def __init__(self, meeting: Meeting, me: Member, limits: DistributedConfig) -> None:
        self.verdict: Verdict | None = None
        self.store_is_lost = False
        self._me, self._members, self._limits = me, meeting.members, limits
        self._store = meeting.connect(limits.heartbeat_timeout)
        self._interval = min(0.5, limits.heartbeat_timeout / 10)
        self._watched = self._members[1:] if me.rank == 0 else self._members[:1]
        self._neighbours = _local_processes(me, self._members)
        self._last_contact = time.monotonic()
        self._heard = {
            member.rank: (Heartbeat(number=0, phase="starting", done=0), time.monotonic()) for member in self._members
        }
        activity.current().advance(0)  # a program may have done other things for hours since the import
        self._accusation: Verdict | None = None
        self._finishing = False
        self._wake, self._decided, self._stopped = threading.Event(), threading.Event(), threading.Event()
        # A call to the store can outlast its timeout when the link is down, so another thread keeps the deadlines.
        self._threads = [threading.Thread(target=work, daemon=True) for work in (self._talk, self._enforce)]
        for thread in self._threads:
            thread.start()

    def accuse(self, verdict: Verdict) -> Verdict:
        """Post this rank's own failure, and return the job's verdict: an earlier one, if this failure only follows."""
        self._accusation = verdict
        self._wake.set()
        self._decided.wait(_STORE_SECONDS)
        return self.verdict or verdict

    def expect_departures(self) -> None:
        """The work is done: from now on a rank that exits has not died."""
        self._finishing = True

    def stop(self) -> None:
        self._stopped.set()
        self._wake.set()
        for thread in self._threads:
            thread.join(_STORE_SECONDS)

    def _talk(self) -> None:
        number = 0
        try:
            while not self._stopped.is_set():
                number += 1
                phase = activity.current()
                beat = Heartbeat(number=number, phase=phase.name, done=phase.done)
                self._store.set(f"heartbeat/{self._me.rank}", beat.model_dump_json())
                self._listen(self._store, phase)
                if found := self._dead_neighbour() or self._silent_rank() or self._own_stall() or self._accusation:
                    self._store.compare_set("verdict", "", found.model_dump_json())
                if self._store.check(["verdict"]):
                    self._decide(Verdict.model_validate_json(self._store.get("verdict")))
                    return
                self._last_contact = time.monotonic()
                self._wake.wait(self._interval)
        except DistError:
            self._decide(self._dead_neighbour() or self._lost_store("has closed"))

    def _listen(self, store: Store, phase: activity.Phase) -> None:
        ranks = [member.rank for member in self._watched]
        if not store.check([f"heartbeat/{rank}" for rank in ranks]):
            ranks = [rank for rank in ranks if store.check([f"heartbeat/{rank}"])]
        values = store.multi_get([f"heartbeat/{rank}" for rank in ranks]) if ranks else []
        beats = [Heartbeat.model_validate_json(value) for value in values]
        for rank, beat in zip(ranks, beats, strict=True):
            if beat.number != self._heard[rank][0].number:
                self._heard[rank] = beat, time.monotonic()
        if phase.shared:
            phase.done_by_peers = max(phase.done_by_peers, sum(beat.done for beat in beats if beat.phase == phase.name))

    def _dead_neighbour(self) -> Verdict | None:
        for member, process in self._neighbours:
            if not self._finishing and _has_ended(process):
                return self._blame(
                    member, "died", "If it logged no error, it was killed: look for the kernel's OOM killer."
                )
        return None

    def _silent_rank(self) -> Verdict | None:
        limit = self._limits.heartbeat_timeout
        for member in self._watched:
            if not self._finishing and time.monotonic() - self._heard[member.rank][1] > limit:
                return self._blame(member, f"went silent for {limit:g} s", "It is dead, frozen or cut off.")
        return None

    def _own_stall(self) -> Verdict | None:
        phase, limit = activity.current(), self._limits.stall_timeout
        if phase.waiting or time.monotonic() - phase.last_progress <= limit:
            return None
        message = f"Rank {self._me} made no progress for {limit:g} s (distributed.stall_timeout) while {phase.name}."
        return Verdict(culprit=self._me.rank, message=message)

    def _lost_store(self, what: str) -> Verdict:
        self.store_is_lost = True
        what = f"or its launcher died or is cut off: the store at {master_address()} {what}"
        return self._blame(self._members[0], what, "Look at that host's log.", separator=",")

    def _blame(self, member: Member, what: str, advice: str, separator: str = "") -> Verdict:
        beat = self._heard[member.rank][0]
        doing = f"{separator} while {beat.phase}" if beat.number else ""
        return Verdict(culprit=member.rank, message=f"Rank {member} {what}{doing}. {advice}")

    def _decide(self, verdict: Verdict) -> None:
        self.verdict = self.verdict or verdict
        self._decided.set()

    def _enforce(self) -> None:
        limit = self._limits.heartbeat_timeout
        while self.verdict is None:
            if self._stopped.wait(self._interval):
                return
            if time.monotonic() - self._last_contact > limit + self._interval:
                self._decide(self._lost_store(f"has not answered for {limit:g} s"))
        if not self._stopped.wait(_GRACE_SECONDS):
            # The main thread is inside a collective or a long call, where no exception can reach it.
            log.error("%s", self.verdict.message)
            os._exit(self.verdict.exit_status)


def _local_processes(me: Member, members: list[Member]) -> list[tuple[Member, psutil.Process]]:
    """This machine's other ranks, whose death shows at once. Containers may share a name, but not a start time."""
    found = []
    for member in members:
        if member.host == me.host and member != me:
            with suppress(psutil.Error):
                process = psutil.Process(member.pid)
                if process.pid != me.pid and process.create_time() == member.started:
                    found.append((member, process))
    return found


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
