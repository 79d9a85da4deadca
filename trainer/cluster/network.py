"""Choosing the address and the interface on which a job listens. Its ports have no authentication."""

import ipaddress
import logging
import os
import socket
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import psutil

from trainer.diagnosis.machine import nccl_environment

log = logging.getLogger(__name__)

_ROUTES = Path("/proc/net/route")


def address_towards(host: str) -> str | None:
    """This machine's address on its route to `host`."""
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # looks up the route and sends nothing
            return probe.getsockname()[0]
    except OSError:
        return None


def store_address(master: str, *, is_one_host: bool) -> str:
    """The one address of rank 0's host on which its store listens, for ranks that were told to meet at `master`."""
    address = _resolve(master)
    if _is_loopback(address):
        # Debian makes a host's own name mean loopback, but only on that host. The others find its main address.
        is_host_name = master != address and "localhost" not in master
        return (_main_address() or address) if is_host_name and not is_one_host else address
    if any(own.address == address for addresses in psutil.net_if_addrs().values() for own in addresses):
        return address
    return address_towards(address) or address  # a router or a Kubernetes Service forwards from `master` to here


@cache
def address_of_master(master: str, *, is_one_host: bool) -> str:
    """Where a rank finds that store. It differs from `master` only on rank 0's host, if the name is loopback there."""
    return store_address(master, is_one_host=is_one_host) if _is_loopback(_resolve(master)) else master


def _resolve(host: str) -> str:
    """The first address of a name, IPv4 if it has one."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    _family, _kind, _protocol, _name, endpoint = min(found, key=lambda entry: entry[0])
    return str(endpoint[0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _main_address() -> str | None:
    """The IPv4 address of the interface with the default route, or else of the first one with any route."""
    routes = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
    routes.sort(key=lambda route: route[1] != "00000000")
    for interface, *_ in routes:
        for address in psutil.net_if_addrs().get(interface, ()):
            if address.family == socket.AF_INET:
                return address.address
    return None


def choose_interface(own: str | None, all_addresses: Sequence[str | None]) -> None:
    """Set gloo's and NCCL's interface, from each rank's address on its route to the master.

    By default, gloo listens where the host name resolves, which may be loopback for several hosts or a public address
    for one. NCCL avoids loopback, and may pick a dead bridge.
    """
    routable = [address for address in all_addresses if address and not ipaddress.ip_address(address).is_loopback]
    if routable and own not in routable:  # on the master, its own name may resolve to loopback
        own = address_towards(routable[0])
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address.partition("%")[0] == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if "NCCL_SOCKET_IFNAME" not in nccl_environment():
                os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"
            if len(set(all_addresses)) > 1:
                log.info("Hosts connect over %s", os.environ["GLOO_SOCKET_IFNAME"])
            return
