"""Meeting the other ranks in the launcher's TCP store, before any process group exists."""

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

from trainer.cluster.health.incident import Culprit, PeerFailure, Verdict
from trainer.cluster.network import address_towards
from trainer.cluster.topology import Topology
from trainer.errors import RunError, UsageError
from trainer.text import count, name_some

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02
_REMINDER_SECONDS = 10


class Member(BaseModel):
    rank: int
    local_rank: int
    host: str
    address: str | None
    """Its own, on the route to the master."""
    device: str
    pid: int
    started: float

    def __str__(self) -> str:
        return f"{self.rank} on {self.host}"

    def is_beside(self, other: "Member") -> bool:
        return (self.host, self.address) == (other.host, other.address)


@dataclass(frozen=True)
class Meeting:
    members: list[Member]
    life: str
    """Names this start of the job. Keys outlive a restart by the launcher, so each start has its own prefix."""
    server: Store

    def connect(self, timeout: float) -> Store:
        """A new client. Threads cannot share one, since a blocking call holds up the others."""
        return PrefixStore(
            self.life, self.server if len(self.members) == 1 else _connect(is_server=False, timeout=timeout)
        )


def master_address() -> str:
    return f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"


def launcher_holds_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def describe_self(topology: Topology, device: str) -> Member:
    started = psutil.Process().create_time()
    address = address_towards(os.environ["MASTER_ADDR"] if topology.world_size > 1 else "127.0.0.1")
    place = {"rank": topology.rank, "local_rank": topology.local_rank, "host": topology.host, "address": address}
    return Member.model_validate(place | {"device": device, "pid": os.getpid(), "started": started})


def describe_members(members: list[Member]) -> str:
    hosts = [member.host for member in members if member.local_rank == 0]
    devices = ", ".join(f"{number} x {name}" for name, number in Counter(m.device for m in members).items())
    return f"{count(len(members), 'rank')} on {count(len(hosts), 'host')} ({name_some(hosts)}), devices {devices}"


def meet(me: Member, world_size: int, timeout: float) -> Meeting:
    if world_size == 1:
        return Meeting([me], uuid.uuid4().hex, HashStore())
    is_server = me.rank == 0 and not launcher_holds_store()
    deadline = time.monotonic() + timeout
    try:
        if not is_server:
            _await_server(deadline)
        server = _serve(master_address(), timeout) if is_server else _connect(is_server=False, timeout=timeout)
        lobby = PrefixStore("steadytune", server)
        life = f"steadytune/{uuid.uuid4().hex}" if me.rank == 0 else _ask_for_life(lobby, deadline)
        store = PrefixStore(life, server)
        _append_line(store, "members", me.model_dump_json())
        store.add("arrived", 1)
        return Meeting(_await_members(me, world_size, store, lobby, life, deadline), life, server)
    except DistError as error:
        reason = str(error).splitlines()[0]
        raise RunError(f"Rank {me} could not meet the others at {master_address()} (rank 0's host): {reason}") from None


@cache
def _serve(_address: str, timeout: float) -> Store:
    """For as long as the process lives: in a program's next call, another rank may be there before rank 0."""
    return _connect(is_server=True, timeout=timeout)


def _connect(*, is_server: bool, timeout: float) -> Store:
    return TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=is_server,
        timeout=timedelta(seconds=timeout),
        wait_for_workers=False,
        multi_tenant=True,
    )


def _append_line(store: Store, key: str, line: str) -> None:
    store.append(key, line + "\n")  # type: ignore[attr-defined]


def _await_server(deadline: float) -> None:
    # The store's own retries cannot be interrupted, and overrun their timeout.
    for attempt in itertools.count(1):
        try:
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise _absence([0], f"Rank 0 never opened {master_address()}: {error}.") from None
            if attempt % 50 == 0:
                log.warning("Waiting for rank 0 to open %s", master_address())
            time.sleep(10 * POLL_SECONDS)


def _ask_for_life(lobby: Store, deadline: float) -> str:
    # A fresh ticket, so that an answer left by an earlier life cannot be taken for ours.
    ticket = uuid.uuid4().hex
    _append_line(lobby, "tickets", ticket)
    while not lobby.check([ticket]):
        if time.monotonic() > deadline:
            raise _absence([0], f"Rank 0 never arrived at {master_address()}.")
        time.sleep(POLL_SECONDS)
    return lobby.get(ticket).decode()


def _await_members(me: Member, world_size: int, store: Store, lobby: Store, life: str, deadline: float) -> list[Member]:
    def members() -> list[Member]:
        return sorted(
            map(Member.model_validate_json, store.get("members").splitlines()), key=lambda member: member.rank
        )

    answered: set[str] = set()
    next_reminder = time.monotonic() + _REMINDER_SECONDS
    while store.add("arrived", 0) < world_size:
        if me.rank == 0 and lobby.check(["tickets"]):
            for ticket in set(lobby.get("tickets").decode().split()) - answered:
                lobby.set(ticket, life)
                answered.add(ticket)
        if store.check(["given up"]) or time.monotonic() > deadline:
            absent = _absent(present := members(), world_size)
            store.set("given up", "")
            time.sleep(2 if me.rank == 0 else 0)  # the store may end with it, and the others have yet to read that
            raise _absence(absent, f"Gave up waiting for {_name_absent(absent, present, world_size)}.")
        if me.rank == 0 and time.monotonic() > next_reminder:
            log.info("Waiting for %s", _name_absent(_absent(members(), world_size), members(), world_size))
            next_reminder += _REMINDER_SECONDS
        time.sleep(POLL_SECONDS * (1 + world_size / 16))
    present = members()
    for first, second in itertools.pairwise(present):
        if first.rank == second.rank:
            raise UsageError(
                f"Both {first.host} and {second.host} have a rank {first.rank}. Check their --machine_rank."
            )
    return present


def _absent(present: list[Member], world_size: int) -> list[int]:
    return sorted(set(range(world_size)) - {member.rank for member in present})


def _name_absent(absent: list[int], present: list[Member], world_size: int) -> str:
    """They have told us nothing, but where they belong follows from the ranks that are here."""
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    hosts = {member.rank // per_node: member.host for member in present}
    nodes = [f"node {n}{f' ({hosts[n]})' if n in hosts else ''}" for n in sorted({rank // per_node for rank in absent})]
    ranks = f"rank{'s' * (len(absent) > 1)} {name_some(list(map(str, absent)), 16)} of {world_size}"
    return f"{ranks}, on {name_some(nodes)}" if "LOCAL_WORLD_SIZE" in os.environ else ranks


def _absence(ranks: list[int], cause: str) -> PeerFailure:
    culprits = [Culprit(rank=rank, host="unknown", phase="starting") for rank in ranks]
    return PeerFailure(
        Verdict(culprits=culprits, cause=cause, remedy="Check that every node was started, and its log.")
    )
