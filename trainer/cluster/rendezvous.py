"""How the ranks of a job meet in a TCP store, before any process group exists.

The store is the launcher's, or else rank 0 opens one. A launcher's store keeps its keys when it restarts the ranks, so
rank 0 draws a new attempt id at each start, and hands it to every rank that asks. All later keys lie under that id.

A launcher first waits for all its own nodes. No rank exists during that wait, so nothing here can log or end it.
"""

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
from trainer.cluster.incident import Culprit, PeerFailure, Verdict
from trainer.cluster.network import address_of_master, address_towards, store_address
from trainer.cluster.topology import Topology

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02
_RETRY_SECONDS = 10 * POLL_SECONDS
_REMINDER_SECONDS = 10


class Member(BaseModel):
    """One rank of the job, as it has described itself to the others."""

    rank: int
    local_rank: int
    host: str
    address: str | None
    """The rank's IP address on its route to the master."""
    device: str
    pid: int
    started: float
    """When the process started, which tells it from another one with the same pid."""

    def __str__(self) -> str:
        return f"{self.rank} on {self.host}"

    def shares_host(self, other: "Member") -> bool:
        return self.host == other.host and self.address == other.address


@dataclass(frozen=True)
class Rendezvous:
    """The ranks that have met, and their store."""

    members: list[Member]
    attempt_id: str
    """The prefix of all store keys of this start of the job."""
    store: Store

    def connect(self, timeout: float) -> Store:
        """A new client of the store. Threads cannot share one, since a blocking call holds up the others."""
        client = self.store if len(self.members) == 1 else _connect(timeout)
        return PrefixStore(self.attempt_id, client)


def meet(me: Member, world_size: int, timeout: float) -> Rendezvous:
    """Wait until all ranks have arrived. After `timeout` seconds, raise an error that names the missing ones."""
    if world_size == 1:
        return Rendezvous([me], uuid.uuid4().hex, HashStore())
    deadline = time.monotonic() + timeout
    try:
        if me.rank == 0 and not launcher_holds_store():
            _start_server(deadline)
        _await_server(deadline)
        store = _connect(timeout)
        handshake = PrefixStore("steadytune", store)
        attempt_id = f"steadytune/{uuid.uuid4().hex}" if me.rank == 0 else _request_attempt_id(handshake, deadline)

        attempt_store = PrefixStore(attempt_id, store)
        _append_line(attempt_store, "members", me.model_dump_json())
        attempt_store.add("arrived", 1)
        _await_members(me, world_size, attempt_store, handshake, attempt_id, deadline)
        members = _read_members(attempt_store)
    except DistError as error:
        reason = str(error).splitlines()[0]
        raise RunError(f"Rank {me} could not meet the others at {master_address()} (rank 0's host): {reason}") from None
    _check_ranks_are_distinct(members)
    return Rendezvous(members, attempt_id, store)


def describe_self(topology: Topology, device_name: str) -> Member:
    master = os.environ["MASTER_ADDR"] if topology.world_size > 1 else "127.0.0.1"
    return Member(
        rank=topology.rank,
        local_rank=topology.local_rank,
        host=topology.host,
        address=address_towards(master),
        device=device_name,
        pid=os.getpid(),
        started=psutil.Process().create_time(),
    )


def describe_members(members: list[Member]) -> str:
    """A line for the log, such as `16 ranks on 2 hosts (a, b), devices 16 x NVIDIA H100`."""
    hosts = [member.host for member in members if member.local_rank == 0]
    device_counts = Counter(member.device for member in members)
    devices = ", ".join(f"{number} x {name}" for name, number in device_counts.items())
    return f"{count(len(members), 'rank')} on {count(len(hosts), 'host')} ({name_some(hosts)}), devices {devices}"


def master_address() -> str:
    return f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"


def store_host() -> str:
    """The name or address under which this rank reaches the store."""
    return address_of_master(os.environ["MASTER_ADDR"], is_one_host=_is_one_host())


def launcher_holds_store() -> bool:
    """Whether the store runs in the launcher's process, so that rank 0 must not open one."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def launcher_restarts() -> bool:
    """Whether the launcher starts the ranks again after a failure."""
    return os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def _is_one_host() -> bool:
    """Whether the launcher says that all ranks are on this host."""
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]


@cache
def _serve(host: str, port: int) -> Store:
    """Start a store that lasts as long as the process: in a later API call, another rank may arrive before rank 0.

    By itself, torch's store listens on every address of the host. So it is given a socket that is bound to one.
    """
    address = store_address(host, is_one_host=_is_one_host())
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, port), family=family)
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
            time.sleep(_RETRY_SECONDS)


def _await_server(deadline: float) -> None:
    """Wait until the store's port is open. The store's own retries cannot be interrupted, and overrun their timeout."""
    for attempt in itertools.count(1):
        try:
            socket.create_connection((store_host(), int(os.environ["MASTER_PORT"])), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise _missing_ranks_error([0], f"Rank 0 never opened {master_address()}: {error}.") from None
            if attempt % 50 == 0:
                log.warning("Waiting for rank 0 to open %s", master_address())
            time.sleep(_RETRY_SECONDS)


def _connect(timeout: float) -> Store:
    return TCPStore(store_host(), int(os.environ["MASTER_PORT"]), timeout=timedelta(seconds=timeout))


def _append_line(store: Store, key: str, line: str) -> None:
    store.append(key, line + "\n")  # type: ignore[attr-defined]


def _request_attempt_id(handshake: Store, deadline: float) -> str:
    """Ask rank 0 for the attempt id, with a new ticket, so that an earlier attempt's answer cannot pass for ours."""
    ticket = uuid.uuid4().hex
    _append_line(handshake, "tickets", ticket)
    while not handshake.check([ticket]):
        if time.monotonic() > deadline:
            raise _missing_ranks_error([0], f"Rank 0 never arrived at {master_address()}.")
        time.sleep(POLL_SECONDS)
    return handshake.get(ticket).decode()


def _await_members(
    me: Member, world_size: int, store: Store, handshake: Store, attempt_id: str, deadline: float
) -> None:
    """Wait until every rank has arrived. Meanwhile, rank 0 answers the others' tickets with the attempt id."""
    answered_tickets: set[str] = set()
    next_reminder = time.monotonic() + _REMINDER_SECONDS
    while store.add("arrived", 0) < world_size:  # adding 0 reads the counter
        if me.rank == 0 and handshake.check(["tickets"]):
            tickets = set(handshake.get("tickets").decode().split())
            for ticket in tickets - answered_tickets:
                handshake.set(ticket, attempt_id)
                answered_tickets.add(ticket)

        if store.check(["given up"]) or time.monotonic() > deadline:
            present = _read_members(store)
            store.set("given up", "")
            if me.rank == 0:
                time.sleep(2)  # rank 0 may host the store, which the others have yet to read
            cause = f"Gave up waiting for {_name_missing(present, world_size)}."
            raise _missing_ranks_error(_missing_ranks(present, world_size), cause)

        if me.rank == 0 and time.monotonic() > next_reminder:
            log.info("Waiting for %s", _name_missing(_read_members(store), world_size))
            next_reminder += _REMINDER_SECONDS
        time.sleep(POLL_SECONDS * (1 + world_size / 16))


def _read_members(store: Store) -> list[Member]:
    members = [Member.model_validate_json(line) for line in store.get("members").splitlines()]
    return sorted(members, key=lambda member: member.rank)


def _check_ranks_are_distinct(sorted_members: list[Member]) -> None:
    for first, second in itertools.pairwise(sorted_members):
        if first.rank == second.rank:
            raise UsageError(
                f"Both {first.host} and {second.host} have a rank {first.rank}. Check their --machine_rank."
            )


def _missing_ranks(present: list[Member], world_size: int) -> list[int]:
    return sorted(set(range(world_size)) - {member.rank for member in present})


def _name_missing(present: list[Member], world_size: int) -> str:
    """Name the ranks that have not arrived, as in `ranks 2, 3 of 4, on node 1`."""
    missing = _missing_ranks(present, world_size)
    noun = "ranks" if len(missing) > 1 else "rank"
    numbers = name_some([str(rank) for rank in missing], 16)
    ranks = f"{noun} {numbers} of {world_size}"
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return ranks

    ranks_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    hosts = {member.rank // ranks_per_node: member.host for member in present}
    nodes = sorted({rank // ranks_per_node for rank in missing})
    node_names = [f"node {node} ({hosts[node]})" if node in hosts else f"node {node}" for node in nodes]
    return f"{ranks}, on {name_some(node_names)}"


def _missing_ranks_error(ranks: list[int], cause: str) -> PeerFailure:
    culprits = [Culprit(rank=rank, host="unknown", phase="starting") for rank in ranks]
    remedy = (
        "Check that every node was started, and its log. "
        "If rank 0's host has several addresses, give every rank the same one as MASTER_ADDR."
    )
    return PeerFailure(Verdict(culprits=culprits, cause=cause, remedy=remedy))
