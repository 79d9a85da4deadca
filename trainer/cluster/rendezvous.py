"""Meeting the other ranks in the launcher's TCP store, before any process group exists."""

import logging
import os
import socket
import time
import uuid
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

import psutil
from pydantic import BaseModel
from torch.distributed import DistError, PrefixStore, Store, TCPStore

from trainer.cluster.network import address_towards
from trainer.cluster.topology import Topology
from trainer.errors import RunError
from trainer.text import count, name_some

log = logging.getLogger(__name__)

POLL_SECONDS = 0.02
_REMINDER_SECONDS = 30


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


@dataclass(frozen=True)
class Meeting:
    members: list[Member]
    life: str
    """Names this start of the job. Keys outlive a restart by the launcher, so each start has its own prefix."""
    server: Store
    """Kept because it may be the store's server."""

    def connect(self, timeout: float) -> Store:
        """A new client. Threads cannot share one, since a blocking call holds up the others."""
        return PrefixStore(self.life, _connect(is_server=False, timeout=timeout))


def master_address() -> str:
    return f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"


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
    is_server = me.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    deadline = time.monotonic() + timeout
    try:
        if not is_server:
            _await_server(deadline)
        server = _connect(is_server=is_server, timeout=timeout)
        lobby = PrefixStore("steadytune", server)
        life = f"steadytune/{uuid.uuid4().hex}" if me.rank == 0 else _ask_for_life(lobby, deadline)
        store = PrefixStore(life, server)
        _append_line(store, "members", me.model_dump_json())
        return Meeting(_await_members(me, world_size, store, lobby, life, deadline), life, server)
    except DistError as error:
        reason = str(error).splitlines()[0]
        raise RunError(f"Rank {me} could not meet the others at {master_address()} (rank 0's host): {reason}") from None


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
    while True:
        try:
            socket.create_connection((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])), timeout=5).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise RunError(f"Rank 0 never opened {master_address()}: {error}. Has its host started?") from None
            time.sleep(10 * POLL_SECONDS)


def _ask_for_life(lobby: Store, deadline: float) -> str:
    # A fresh ticket, so that an answer left by an earlier life cannot be taken for ours.
    ticket = uuid.uuid4().hex
    _append_line(lobby, "tickets", ticket)
    while not lobby.check([ticket]):
        if time.monotonic() > deadline:
            raise RunError(f"Rank 0 never arrived at {master_address()}. Look at its log.")
        time.sleep(POLL_SECONDS)
    return lobby.get(ticket).decode()


def _await_members(me: Member, world_size: int, store: Store, lobby: Store, life: str, deadline: float) -> list[Member]:
    answered: set[str] = set()
    next_reminder = time.monotonic() + _REMINDER_SECONDS
    while True:
        lines = store.get("members").splitlines()
        if len(lines) >= world_size:
            return sorted(map(Member.model_validate_json, lines), key=lambda member: member.rank)
        if me.rank == 0 and lobby.check(["tickets"]):
            for ticket in set(lobby.get("tickets").decode().split()) - answered:
                lobby.set(ticket, life)
                answered.add(ticket)
        if time.monotonic() > min(next_reminder, deadline):
            absent = sorted(set(range(world_size)) - {Member.model_validate_json(line).rank for line in lines})
            missing = f"rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))} of {world_size}"
            if time.monotonic() > deadline:
                raise RunError(f"Gave up waiting for {missing}. Check that every node was started, and its log.")
            log.info("Waiting for %s to arrive", missing)
            next_reminder += _REMINDER_SECONDS
        time.sleep(POLL_SECONDS * (1 + world_size / 16))
