"""The rendezvous of the ranks in the launcher's TCP store, before any process group exists."""

import itertools
import logging
import os
import socket
import time
import uuid
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from functools import cache

import psutil
from pydantic import BaseModel
from torch.distributed import DistError, HashStore, PrefixStore, Store, TCPStore

from trainer.base.errors import RunError, UsageError
from trainer.base.text import count, name_some
from trainer.cluster.health.incident import Culprit, PeerFailure, Verdict
from trainer.cluster.network import address_of_master, address_towards, store_address
from trainer.cluster.topology import Topology

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02
_REMINDER_SECONDS = 10


class Member(BaseModel):
    rank: int
    local_rank: int
    host: str
    address: str | None
    """The rank's IP address on its route to the master."""
    device: str
    pid: int
    started: float

    def __str__(self) -> str:
        return f"{self.rank} on {self.host}"

    def shares_host(self, other: "Member") -> bool:
        return (self.host, self.address) == (other.host, other.address)


@dataclass(frozen=True)
class Rendezvous:
    members: list[Member]
    attempt_id: str
    """The key prefix of this start of the job. Each start has its own, since keys outlive a restart by the launcher."""
    server: Store

    def connect(self, timeout: float) -> Store:
        """A new store client. Threads cannot share one, since a blocking call holds up the others."""
        client = self.server if len(self.members) == 1 else _connect(timeout)
        return PrefixStore(self.attempt_id, client)


def master_address() -> str:
    return f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"


def store_host() -> str:
    """The name or address under which this rank reaches the store."""
    return address_of_master(os.environ["MASTER_ADDR"], is_one_host=_is_one_host())


def _is_one_host() -> bool:
    """Whether the launcher says that all ranks are on this host."""
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]


def launcher_holds_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def launcher_restarts() -> bool:
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def describe_self(topology: Topology, device: str) -> Member:
    started = psutil.Process().create_time()
    address = address_towards(os.environ["MASTER_ADDR"] if topology.world_size > 1 else "127.0.0.1")
    place = {"rank": topology.rank, "local_rank": topology.local_rank, "host": topology.host, "address": address}
    return Member.model_validate(place | {"device": device, "pid": os.getpid(), "started": started})


def describe_members(members: list[Member]) -> str:
    hosts = [member.host for member in members if member.local_rank == 0]
    devices = ", ".join(f"{number} x {name}" for name, number in Counter(m.device for m in members).items())
    return f"{count(len(members), 'rank')} on {count(len(hosts), 'host')} ({name_some(hosts)}), devices {devices}"


def meet(me: Member, world_size: int, timeout: float) -> Rendezvous:
    if world_size == 1:
        return Rendezvous([me], uuid.uuid4().hex, HashStore())
    is_server = me.rank == 0 and not launcher_holds_store()
    deadline = time.monotonic() + timeout
    try:
        if is_server:
            _start_server(deadline)
        _await_server(deadline)
        server = _connect(timeout)
        handshake = PrefixStore("steadytune", server)
        attempt_id = f"steadytune/{uuid.uuid4().hex}" if me.rank == 0 else _request_attempt_id(handshake, deadline)
        store = PrefixStore(attempt_id, server)
        _append_line(store, "members", me.model_dump_json())
        store.add("arrived", 1)
        return Rendezvous(_await_members(me, world_size, store, handshake, attempt_id, deadline), attempt_id, server)
    except DistError as error:
        reason = str(error).splitlines()[0]
        raise RunError(f"Rank {me} could not meet the others at {master_address()} (rank 0's host): {reason}") from None


@cache
def _serve(host: str, port: int) -> Store:
    """Start a store that lasts as long as the process: in a later API call, another rank may arrive before rank 0.

    By itself, torch's store listens on every address of the host. So it is given a socket that is bound to one.
    """
    address = store_address(host, is_one_host=_is_one_host())
    listener = socket.create_server((address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    return TCPStore(address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _start_server(deadline: float) -> None:
    while True:
        try:
            _serve(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            return
        except OSError as error:
            may_resolve_later = isinstance(error, socket.gaierror)  # as a pod's name does, some seconds after its start
            if not may_resolve_later or time.monotonic() > deadline:
                raise RunError(
                    f"Rank 0 cannot listen at {master_address()}: {error}. Check MASTER_ADDR and MASTER_PORT."
                ) from None
            time.sleep(10 * POLL_SECONDS)


def _connect(timeout: float) -> Store:
    return TCPStore(store_host(), int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=timeout))


def _append_line(store: Store, key: str, line: str) -> None:
    store.append(key, line + "\n")  # type: ignore[attr-defined]


def _await_server(deadline: float) -> None:
    # The store's own retries cannot be interrupted, and overrun their timeout.
    for attempt in itertools.count(1):
        try:
            socket.create_connection((store_host(), int(os.environ["MASTER_PORT"])), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise _missing_ranks_error([0], f"Rank 0 never opened {master_address()}: {error}.") from None
            if attempt % 50 == 0:
                log.warning("Waiting for rank 0 to open %s", master_address())
            time.sleep(10 * POLL_SECONDS)


def _request_attempt_id(handshake: Store, deadline: float) -> str:
    # A fresh id, so that an answer left by an earlier attempt cannot be mistaken for ours.
    request_id = uuid.uuid4().hex
    _append_line(handshake, "tickets", request_id)
    while not handshake.check([request_id]):
        if time.monotonic() > deadline:
            raise _missing_ranks_error([0], f"Rank 0 never arrived at {master_address()}.")
        time.sleep(POLL_SECONDS)
    return handshake.get(request_id).decode()


def _await_members(
    me: Member, world_size: int, store: Store, handshake: Store, attempt_id: str, deadline: float
) -> list[Member]:
    def members() -> list[Member]:
        return sorted(map(Member.model_validate_json, store.get("members").splitlines()), key=lambda m: m.rank)

    answered: set[str] = set()
    next_reminder = time.monotonic() + _REMINDER_SECONDS
    while store.add("arrived", 0) < world_size:
        if me.rank == 0 and handshake.check(["tickets"]):
            for request_id in set(handshake.get("tickets").decode().split()) - answered:
                handshake.set(request_id, attempt_id)
                answered.add(request_id)
        if store.check(["given up"]) or time.monotonic() > deadline:
            missing = _missing_ranks(present := members(), world_size)
            store.set("given up", "")
            time.sleep(2 if me.rank == 0 else 0)  # rank 0 may host the store, which the others have yet to read
            raise _missing_ranks_error(missing, f"Gave up waiting for {_name_missing(missing, present, world_size)}.")
        if me.rank == 0 and time.monotonic() > next_reminder:
            log.info("Waiting for %s", _name_missing(_missing_ranks(members(), world_size), members(), world_size))
            next_reminder += _REMINDER_SECONDS
        time.sleep(POLL_SECONDS * (1 + world_size / 16))
    present = members()
    for first, second in itertools.pairwise(present):
        if first.rank == second.rank:
            raise UsageError(
                f"Both {first.host} and {second.host} have a rank {first.rank}. Check their --machine_rank."
            )
    return present


def _missing_ranks(present: list[Member], world_size: int) -> list[int]:
    return sorted(set(range(world_size)) - {member.rank for member in present})


def _name_missing(missing: list[int], present: list[Member], world_size: int) -> str:
    """Name the missing ranks and their nodes, which are inferred from the ranks that have arrived."""
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    hosts = {member.rank // per_node: member.host for member in present}
    nodes = [f"node {n}{f' ({hosts[n]})' if n in hosts else ''}" for n in sorted({r // per_node for r in missing})]
    ranks = f"rank{'s' * (len(missing) > 1)} {name_some(list(map(str, missing)), 16)} of {world_size}"
    return f"{ranks}, on {name_some(nodes)}" if "LOCAL_WORLD_SIZE" in os.environ else ranks


def _missing_ranks_error(ranks: list[int], cause: str) -> PeerFailure:
    culprits = [Culprit(rank=rank, host="unknown", phase="starting") for rank in ranks]
    remedy = (
        "Check that every node was started, and its log. "
        "If rank 0's host has several addresses, give every rank the same one as MASTER_ADDR."
    )
    return PeerFailure(Verdict(culprits=culprits, cause=cause, remedy=remedy))
