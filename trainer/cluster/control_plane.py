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
from torch.distributed import DistError, PrefixStore, ProcessGroup, Store

from trainer.base import activity
from trainer.base.devices import CPU, accelerator_count, name_of
from trainer.base.errors import Interrupted, SteadyTuneError, UsageError
from trainer.cluster.device import claim_device
from trainer.cluster.health.failure_detection import Transfers, is_lost_connection, verdict_on
from trainer.cluster.health.incident import ClusterError, PeerFailure, Verdict, write_incident
from trainer.cluster.health.watchdog import Watchdog
from trainer.cluster.launcher import LauncherChoices
from trainer.cluster.rendezvous import POLL_SECONDS, Member, Rendezvous, describe_self, launcher_holds_store, meet
from trainer.cluster.signals import signals_deferred, signals_raise
from trainer.cluster.topology import Topology
from trainer.config.schema import Config, DistributedConfig
from trainer.storage import Location

log = logging.getLogger(__name__)

Value = TypeVar("Value")

_CHUNK_BYTES = 4 << 20  # the store refuses values over 8 MiB
_EXIT_WAIT_SECONDS = 3
_MIN_ARRIVAL_SECONDS = 30  # ranks differ by this much in importing torch from a network disk


class ControlPlane:
    """Collectives over the launcher's store. Every rank must make the same calls in the same order."""

    def __init__(
        self, me: Member, device: torch.device, rendezvous: Rendezvous, limits: DistributedConfig, output: Location
    ) -> None:
        self.me, self.rank, self.device, self.members = me, me.rank, device, rendezvous.members
        self._rendezvous, self.limits = rendezvous, limits
        self._round = 0
        self._failure: tuple[Verdict, Verdict] | None = None
        self._store = rendezvous.connect(limits.heartbeat_timeout)
        self._watchdog = Watchdog(rendezvous, me, limits, output)

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def job(self) -> str:
        """The id of this attempt, which is the same on all ranks."""
        return self._rendezvous.attempt_id

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    @property
    def ranks_by_node(self) -> list[int]:
        firsts = sorted({0, *(member.rank for member in self.members if member.local_rank == 0)})
        return [end - first for first, end in pairwise([*firsts, self.size])]

    @property
    def ranks_on_this_host(self) -> int:
        return sum(member.shares_host(self.me) for member in self.members)

    def on_rank0(self, work: Callable[[], Value], kind: Any = Any) -> Value:
        """Run `work` on rank 0 only, and broadcast its result, of type `kind`, to every rank."""
        if self.size == 1:
            return work()
        codec, topic = codec_of(kind), self._next_topic()
        if not self.is_rank0:
            return codec.validate_json(self._receive(topic))
        value = work()
        self._send(topic, codec.dump_json(value))
        return value

    def scatter(self, messages: list[bytes]) -> bytes:
        """Send `messages[rank]` from rank 0 to each rank."""
        topic = self._next_topic()
        if not self.is_rank0:
            return self._receive(f"{topic}/{self.rank}", last_reader=True)
        for rank in range(1, self.size):
            self._send(f"{topic}/{rank}", messages[rank])
        return messages[0]

    def gather(self, message: bytes) -> list[bytes]:
        """Collect every rank's message on rank 0. The other ranks get an empty list, and do not wait."""
        topic = self._next_topic()
        if not self.is_rank0:
            self._send(f"{topic}/{self.rank}", message)
            return []
        return [message, *(self._receive(f"{topic}/{rank}", last_reader=True) for rank in range(1, self.size))]

    def all_gather(self, value: Value, kind: Any) -> list[Value]:
        """Collect every rank's value, of type `kind`, on every rank."""
        codec = codec_of(kind)
        messages = self.gather(codec.dump_json(value))
        return self.on_rank0(lambda: list(map(codec.validate_json, messages)), list[kind])

    def barrier(self) -> None:
        self.gather(b"")
        self.on_rank0(lambda: None)

    def fresh_prefix(self) -> str:
        """An unused prefix for store keys, the same on all ranks."""
        return f"{self._rendezvous.attempt_id}/{self._next_topic()}"

    def store_for_process_group(self) -> Store:
        # The timeout is long because a rank may be slow to arrive. The watchdog reports one that never does.
        return PrefixStore(self._next_topic(), self._rendezvous.connect(self.limits.stall_timeout))

    def watch(self, groups: list[ProcessGroup]) -> None:
        """Count these groups' collectives in the heartbeats, to tell a stuck rank from those that wait for it."""
        self._watchdog.groups = groups

    def write_incidents_to(self, output: Location) -> None:
        """Use this in place of `output_dir` itself: a folder that takes no write once the run has lost it."""
        self._watchdog.output = output

    def watch_transfers(self) -> Transfers:
        """Counts for the caller to keep, by which the heartbeats tell a dead link from a stuck rank."""
        self._watchdog.transfers = Transfers()
        return self._watchdog.transfers

    def _next_topic(self) -> str:
        self._round += 1
        return f"round/{self._round}"

    def _send(self, topic: str, message: bytes) -> None:
        packed = zlib.compress(message, level=1)
        starts = range(0, len(packed), _CHUNK_BYTES)
        for number, start in enumerate(starts):
            self._store.set(f"{topic}#{number}", packed[start : start + _CHUNK_BYTES])  # type: ignore[arg-type]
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
    def on_failure(self, action: Callable[[Verdict], None]) -> Iterator[None]:
        """If the job fails during the block, run `action` before this rank ends, even if its main thread is stuck."""
        actions = self._watchdog.last_actions
        actions.append(action)
        try:
            yield
        except BaseException as error:
            self._settle(error)
            raise
        finally:
            with suppress(ValueError):
                actions.remove(action)

    @contextmanager
    def propagating_failures(self) -> Iterator[None]:
        """If the block fails on one rank, it fails on all, and all name that rank."""
        try:
            yield
            self.gather(b"")
            self._watchdog.expect_exits()
            self.on_rank0(lambda: None)
        except BaseException as error:
            if self.size == 1:
                raise
            own, verdict = self._settle(error)
            is_expected = isinstance(error, SteadyTuneError | Interrupted)
            if verdict.raised_by != self.rank and not (is_expected and verdict.error == own.error):
                raise PeerFailure(verdict) from None
            error.add_note(verdict.message)
            raise
        finally:
            self._leave()

    def _settle(self, error: BaseException) -> tuple[Verdict, Verdict]:
        """This rank's verdict on its error, and the job's. The first call also waits for the last actions."""
        if self._failure is None:
            own = verdict = verdict_on(error, self.me, self._watchdog.detector)
            with signals_deferred():  # a launcher answers another rank's exit with SIGTERM
                if self.size == 1:
                    self._watchdog.run_last_actions(own)
                else:
                    verdict = self._watchdog.report_failure(own, lost_connection=is_lost_connection(error))
            self._failure = own, verdict
        return self._failure

    def _leave(self) -> None:
        # The store lives in rank 0 or its launcher, which must stay up until the other ranks have read it.
        self._watchdog.expect_exits()
        self._watchdog.stop()
        verdict, deadline = self._watchdog.verdict, time.monotonic() + _EXIT_WAIT_SECONDS
        if verdict and verdict.is_guess:
            return
        others = self.size - (len(verdict.culprits) if verdict and verdict.raised_by is None else 0)
        hosts_store = self.me.shares_host(self.members[0]) if launcher_holds_store() else self.is_rank0
        with suppress(DistError):
            left = self._store.add("left", 1)
            while hosts_store and left < others and time.monotonic() < deadline:
                time.sleep(POLL_SECONDS)
                left = self._store.add("left", 0)


@contextmanager
def join_job(config: Config, *, use_cpu: bool = False) -> Iterator[ControlPlane]:
    """Claim this rank's device and rendezvous with the other ranks."""
    topology, launcher, limits = Topology.from_environment(), LauncherChoices.from_environment(), config.distributed
    output = config.locate(config.output_dir)
    if topology.world_size == 1:
        launcher.check_one_process_was_wanted()
    with signals_raise(), topology.exported(accelerator_count()):
        device, device_error = CPU, None
        try:
            device = CPU if use_cpu or launcher.use_cpu else claim_device(topology, may_use_cpu=config.demo)
        except UsageError as error:  # raised after the rendezvous, so that the other ranks learn of it
            device_error = ClusterError(str(error), "", [topology.rank])
        me = describe_self(topology, name_of(device))
        try:
            rendezvous = meet(me, topology.world_size, max(limits.timeout, _MIN_ARRIVAL_SECONDS))
        except PeerFailure as failure:
            if me.local_rank == 0:
                write_incident(output, failure.verdict, "", me.started, {})
            raise
        control = ControlPlane(me, device, rendezvous, limits, output)
        with control.propagating_failures():
            if device_error:
                raise device_error
            yield control


@cache
def codec_of(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
