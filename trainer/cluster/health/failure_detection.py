"""Failure detection from heartbeats. It blames the rank that stopped, never the ranks that wait for it."""

import re
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pydantic import BaseModel
from torch.distributed import DistError

from trainer.base import activity
from trainer.base.errors import Interrupted, SteadyTuneError
from trainer.cluster.health.incident import ClusterError, Culprit, Verdict, name_ranks
from trainer.cluster.rendezvous import Member
from trainer.config.schema import DistributedConfig
from trainer.storage import without_secrets

_MAX_ERROR_CHARACTERS = 20_000
LOST_CONNECTION_TIMEOUT_SECONDS = 5  # a closed connection has already shown that some rank is gone


class Transfers(BaseModel):
    """A rank's messages round a ring: those that it has begun to send to the next rank, and those that have arrived."""

    sent: int = 0
    received: int = 0


class Heartbeat(BaseModel):
    number: int = 0
    phase: str = "starting"
    step: int | None = None
    done: int = 0
    uses_step_timeout: bool = False
    idle_seconds: float = 0
    """Seconds since the rank last made progress."""
    is_waiting: bool = False
    """Whether the rank is waiting for another one, outside any collective."""
    collectives: int = 0
    """The number of collectives that the rank has entered."""
    transfers: Transfers | None = None
    lost_connection: bool = False


class ReceivedHeartbeat(NamedTuple):
    beat: Heartbeat
    at: float


@dataclass(frozen=True)
class FailureDetector:
    members: Sequence[Member]
    limits: DistributedConfig
    latest: Mapping[int, ReceivedHeartbeat]

    def culprit(self, rank: int) -> Culprit:
        beat = self.latest[rank].beat if rank in self.latest else Heartbeat(phase="running")
        return Culprit(rank=rank, host=self.members[rank].host, phase=beat.phase, step=beat.step)

    def blame(self, ranks: Sequence[int], what: str, remedy: str) -> Verdict:
        culprits = list(map(self.culprit, ranks))
        return Verdict(
            culprits=culprits, cause=f"R{name_ranks(culprits)[1:]} {what} {culprits[0].doing}.", remedy=remedy
        )

    def silence(self, now: float) -> Verdict | None:
        limit = self.limits.heartbeat_timeout
        if any(beat.lost_connection for beat, _ in self.latest.values()):
            limit = min(limit, LOST_CONNECTION_TIMEOUT_SECONDS)
        if all(now - at <= limit for _, at in self.latest.values()):
            return None
        silent = [rank for rank, (_, at) in self.latest.items() if now - at > limit / 2]  # a node fails as a whole
        remedy = "That means killed, frozen or cut off: look at that host's log, memory and network."
        return self.blame(silent, f"went silent for {limit:g} s", f"{remedy} The same command resumes.")

    def stall(self) -> Verdict | None:
        """Detect a stall from all heartbeats. A waiting rank has entered one more collective than a stuck one."""
        working = {
            rank: beat for rank, (beat, _) in self.latest.items() if not (beat.is_waiting or beat.lost_connection)
        }
        fewest = min((beat.collectives for beat in working.values()), default=0)
        behind = {rank: beat for rank, beat in working.items() if beat.collectives == fewest}
        if not any(beat.idle_seconds > self._limit(beat) for beat in behind.values()):
            return None
        stuck = [rank for rank, beat in behind.items() if beat.idle_seconds > self._limit(beat) / 2]
        beat = behind[stuck[0]]
        key = "timeout" if beat.uses_step_timeout else "stall_timeout"
        remedy = f"Its stack is in incident.json. If it was only slow, raise distributed.{key}."
        if len(stuck) == len(self.members) > 1:
            remedy = (
                "No rank is behind the others, so suspect what they share: the network, the GPUs' links or the "
                "storage. incident.json has their stacks, and `--phase check` tests the links."
            )
        return self.blame(stuck, f"made no progress for {self._limit(beat):g} s (distributed.{key})", remedy)

    def dead_link(self) -> Verdict | None:
        """All ranks wait for each other, and one for a message that was sent to it long ago."""
        beats, limit = {rank: beat for rank, (beat, _) in self.latest.items()}, self.limits.timeout
        if not all(beat.is_waiting and beat.idle_seconds > limit for beat in beats.values()):
            return None
        counts = {rank: beat.transfers for rank, beat in beats.items() if beat.transfers}
        for sender, own in sorted(counts.items()):
            if (
                own.sent
                > counts.get(receiver := (sender + 1) % len(self.members), Transfers(received=own.sent)).received
            ):
                return Verdict(
                    culprits=[self.culprit(sender), self.culprit(receiver)],
                    cause=f"What rank {self.members[sender]} sent to rank {self.members[receiver]} has not arrived in "
                    f"{limit:g} s (distributed.timeout).",
                    remedy="Both are alive, so suspect the link between them. `--phase check` tests it.",
                )
        return None

    def _limit(self, beat: Heartbeat) -> float:
        return self.limits.timeout if beat.uses_step_timeout else self.limits.stall_timeout


def is_lost_connection(error: BaseException) -> bool:
    """Whether the error may only be a side effect of another rank's exit."""
    is_library_error = isinstance(error, RuntimeError) and not isinstance(error, SteadyTuneError)
    return isinstance(error, DistError) or (is_library_error and bool(re.search(r"gloo|NCCL|by peer", str(error))))


def verdict_on(error: BaseException, me: Member, detector: FailureDetector) -> Verdict:
    """Summarise this rank's error in one line for the other ranks. This rank itself logs it in full."""
    status = getattr(error, "exit_status", 1)
    if isinstance(error, ClusterError):
        culprits = [detector.culprit(rank).model_copy(update={"phase": "checking the cluster"}) for rank in error.ranks]
        texts = {"cause": error.cause, "remedy": error.remedy, "error": str(error)}
        return Verdict.model_validate({"culprits": culprits, "exit_status": status, "raised_by": me.rank, **texts})
    phase, step = getattr(error, "during", (activity.current().name, None))
    culprit = Culprit(rank=me.rank, host=me.host, phase=phase, step=step)
    if isinstance(error, SteadyTuneError | Interrupted):
        cause, remedy, whole = f"Rank {me} stopped: {str(error).splitlines()[0]}", "", str(error)
    else:
        summary = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(".")
        cause, remedy = f"Rank {me} failed {culprit.doing}: {summary}.", "Its log and incident.json have the traceback."
        whole = "".join(traceback.format_exception(error))
    return Verdict(
        culprits=[culprit],
        cause=without_secrets(cause),
        remedy=remedy or ("The same command resumes once that is fixed." if status == 1 else ""),
        exit_status=status,
        raised_by=me.rank,
        error=without_secrets(whole)[-_MAX_ERROR_CHARACTERS:],
        is_incident=status == 1,
    )
