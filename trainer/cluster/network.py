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
_DEFAULT_DESTINATION = "00000000"


def address_towards(host: str) -> str | None:
    """This machine's address on its route to `host`, or None if it has no such route."""
    try:
        candidates = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)
        family, socket_type, _protocol, _name, endpoint = min(candidates)  # IPv4 first
        with socket.socket(family, socket_type) as probe:
            probe.connect(endpoint)  # looks up the route and sends nothing
            return probe.getsockname()[0]
    except OSError:
        return None


def store_address(master: str, *, is_one_host: bool) -> str:
    """The one address of rank 0's host on which its store listens, for ranks that were told to meet at `master`."""
    address = _resolve(master)
    if _is_loopback(address):
        # Debian makes a host's own name mean loopback, but only on that host. The others find its main address.
        is_host_name = master != address and "localhost" not in master
        if is_host_name and not is_one_host:
            return _main_address() or address
        return address
    for entries in psutil.net_if_addrs().values():
        if any(entry.address == address for entry in entries):
            return address
    return address_towards(address) or address  # a router or a Kubernetes Service forwards from `master` to here


@cache
def address_of_master(master: str, *, is_one_host: bool) -> str:
    """The address at which this rank reaches rank 0's store: `master`, unless that name means loopback here."""
    if _is_loopback(_resolve(master)):
        return store_address(master, is_one_host=is_one_host)
    return master


def choose_interface(my_address: str | None, all_addresses: Sequence[str | None]) -> None:
    """Set gloo's and NCCL's interface, unless the user has. An address is a rank's own, on its route to the master.

    By default, gloo listens where the host name resolves, which may be loopback for several hosts or a public address
    for one. NCCL avoids loopback, and may pick a dead bridge.
    """
    routable = [address for address in all_addresses if address and not _is_loopback(address)]
    if routable and my_address not in routable:  # on the master, its own name may resolve to loopback
        my_address = address_towards(routable[0])
    interface = _interface_with(my_address)
    if interface is None:
        return
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if "NCCL_SOCKET_IFNAME" not in nccl_environment():
        os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"  # without the `=`, NCCL takes the name for a prefix
    if len(set(all_addresses)) > 1:
        log.info("Hosts connect over %s", os.environ["GLOO_SOCKET_IFNAME"])


def _interface_with(address: str | None) -> str | None:
    for interface, entries in psutil.net_if_addrs().items():
        # A link-local IPv6 address is listed with its interface, as in `fe80::1%eth0`.
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return interface
    return None


def _resolve(host: str) -> str:
    """The first address of a host name, IPv4 if it has one."""
    candidates = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    _family, _type, _protocol, _name, endpoint = min(candidates, key=lambda candidate: candidate[0])
    return str(endpoint[0])


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _main_address() -> str | None:
    """The IPv4 address of the interface with the default route, or else of the first one with any route."""
    routes = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
    default_interfaces = [interface for interface, destination, *_ in routes if destination == _DEFAULT_DESTINATION]
    all_interfaces = [interface for interface, *_ in routes]
    for interface in default_interfaces + all_interfaces:
        for entry in psutil.net_if_addrs().get(interface, ()):
            if entry.family == socket.AF_INET:
                return entry.address
    return None
