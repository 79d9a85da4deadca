"""The ranks of a job, and messages between them that need no process group.

A wait here has no timeout. It lasts as long as the other ranks are alive, and the watchdog ends it when one is not.
"""

import logging
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import pairwise
from typing import Any, TypeVar

import torch
from pydantic import TypeAdapter
from torch.distributed import DistError, HashStore, PrefixStore, Store

from trainer import activity
from trainer.cluster.launcher import LauncherChoices
from trainer.cluster.rendezvous import POLL_SECONDS, Meeting, Member, describe_self, meet
from trainer.cluster.signals import signals_raise
from trainer.cluster.topology import Topology
from trainer.cluster.watchdog import Verdict, Watchdog
from trainer.config.schema import DistributedConfig
from trainer.errors import Interrupted, RunError, SteadyTuneError

log = logging.getLogger(__name__)

Value = TypeVar("Value")

_PIECE_BYTES = 4 << 20  # the store refuses values over 8 MiB
_FAREWELL_SECONDS = 3
_MIN_ARRIVAL_SECONDS = 60  # ranks differ by this much in importing torch from a network disk


class PeerFailure(RunError):
    """The job's failure, as the watchdog saw it."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.message)
        self.exit_status = verdict.exit_status


class Team:
    """Every rank must make the same calls in the same order. Rank 0 leads."""

    def __init__(self, me: Member, device: torch.device, meeting: Meeting | None, limits: DistributedConfig) -> None:
        self.me, self.rank, self.device = me, me.rank, device
        self.members = meeting.members if meeting else [me]
        self._meeting, self._limits = meeting, limits
        self._round = 0
        if meeting:
            self._store = meeting.connect(limits.heartbeat_timeout)
            self._watchdog = Watchdog(meeting, me, limits)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def ranks_by_node(self) -> list[int]:
        firsts = sorted({0, *(member.rank for member in self.members if member.local_rank == 0)})
        return [end - first for first, end in pairwise([*firsts, self.size])]

    @property
    def ranks_on_this_host(self) -> int:
        return sum((member.host, member.address) == (self.me.host, self.me.address) for member in self.members)

    def lead(self, work: Callable[[], Value], kind: Any = Any) -> Value:
        """Run `work` on the leader alone, and give its result, of type `kind`, to every rank."""
        if self.size == 1:
            return work()
        codec, topic = codec_of(kind), self._next_topic()
        if not self.leads:
            return codec.validate_json(self._receive(topic))
        value = work()
        self._send(topic, codec.dump_json(value))
        return value

    def scatter(self, messages: list[bytes]) -> bytes:
        """Give each rank its own one of the leader's messages."""
        topic = self._next_topic()
        if not self.leads:
            return self._receive(f"{topic}/{self.rank}", last_reader=True)
        for rank in range(1, self.size):
            self._send(f"{topic}/{rank}", messages[rank])
        return messages[0]

    def gather(self, message: bytes) -> list[bytes]:
        """Every rank's message on the leader. The others get an empty list, and do not wait."""
        topic = self._next_topic()
        if not self.leads:
            self._send(f"{topic}/{self.rank}", message)
            return []
        return [message, *(self._receive(f"{topic}/{rank}", last_reader=True) for rank in range(1, self.size))]

    def poll(self, value: Value, kind: Any) -> list[Value]:
        """Every rank's value, of type `kind`, on every rank."""
        codec = codec_of(kind)
        messages = self.gather(codec.dump_json(value))
        return self.lead(lambda: list(map(codec.validate_json, messages)), list[kind])

    def barrier(self) -> None:
        self.gather(b"")
        self.lead(lambda: None)

    def store_for_process_group(self) -> Store:
        if self._meeting is None:
            return HashStore()
        return PrefixStore(self._next_topic(), self._meeting.connect(self._limits.heartbeat_timeout))

    def _next_topic(self) -> str:
        self._round += 1
        return f"round/{self._round}"

    def _send(self, topic: str, message: bytes) -> None:
        packed = zlib.compress(message, level=1)
        starts = range(0, len(packed), _PIECE_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{topic}#{number}", packed[start : start + _PIECE_BYTES])  # type: ignore[arg-type]
        self._store.set(topic, str(len(starts)))

    def _receive(self, topic: str, *, last_reader: bool = False) -> bytes:
        pause = POLL_SECONDS / 16
        with activity.waiting():
            while not self._store.check([topic]):
                if self._watchdog.verdict:
                    raise PeerFailure(self._watchdog.verdict)
                time.sleep(pause)
                pause = min(pause * 1.2, 10 * POLL_SECONDS)
        keys = [f"{topic}#{number}" for number in range(int(self._store.get(topic)))]
        message = zlib.decompress(b"".join(self._store.get(key) for key in keys))
        if last_reader:
            for key in (topic, *keys):
                self._store.delete_key(key)
        return message

    @contextmanager
    def sharing_its_fate(self) -> Iterator[None]:
        """If the block fails on one rank, it fails on all, and all name that rank."""
        if self.size == 1:
            yield
            return
        try:
            yield
            self.gather(b"")
            self._watchdog.expect_departures()
            self.lead(lambda: None)
        except BaseException as error:
            own = _verdict_on(self.me, error)
            verdict = self._watchdog.accuse(own)
            if verdict.cause != own.cause:
                raise PeerFailure(verdict) from None
            raise
        finally:
            self._leave()

    def _leave(self) -> None:
        # The store may live in the leader or its launcher, so the leader stays until the others have read it.
        self._watchdog.expect_departures()
        self._watchdog.stop()
        deadline = time.monotonic() + _FAREWELL_SECONDS
        with suppress(DistError):
            if self._watchdog.store_is_lost:
                return
            self._store.add("left", 1)
            while self.leads and self._store.add("left", 0) < self.size and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)


@contextmanager
def assemble(limits: DistributedConfig) -> Iterator[Team]:
    """Claim this rank's device and meet the other ranks."""
    topology, launcher = Topology.from_environment(), LauncherChoices.from_environment()
    if launcher.dropped_ranks:
        log.warning("The launcher started only one of the processes asked for. Add --multi_gpu, also for CPU ranks.")
    with signals_raise():
        device = topology.claim_device(use_cpu=launcher.use_cpu)
        me = describe_self(topology, torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu")
        meeting = None
        if topology.world_size > 1:
            meeting = meet(me, topology.world_size, max(limits.timeout, _MIN_ARRIVAL_SECONDS))
        team = Team(me, device, meeting, limits)
        with team.sharing_its_fate():
            yield team


@cache
def codec_of(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _verdict_on(member: Member, error: BaseException) -> Verdict:
    """One line for the other ranks. The rank itself shows all of it."""
    is_expected = isinstance(error, SteadyTuneError | Interrupted)
    cause = (str(error) if is_expected else f"{type(error).__name__}: {error}").partition("\n")[0]
    status = getattr(error, "exit_status", 1)
    return Verdict(culprit=member.rank, message=f"Rank {member} stopped: {cause}", cause=cause, exit_status=status)
