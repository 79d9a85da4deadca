"""Which network interface ranks should talk over."""

import ipaddress
import logging
import os
import socket
from collections.abc import Sequence

import psutil

log = logging.getLogger(__name__)


def address_towards(host: str) -> str | None:
    """This machine's address on its route to `host`."""
    try:
        family, kind, _, _, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4 first
        with socket.socket(family, kind) as probe:
            probe.connect(target)  # looks up the route and sends nothing
            return probe.getsockname()[0]
    except OSError:
        return None


def choose_interface(own: str | None, everyones: Sequence[str | None]) -> None:
    """Takes each rank's address towards the master.

    Left alone, gloo listens where the host name resolves, which is often loopback, and NCCL may pick a dead bridge.
    """
    afar = [address for address in everyones if address and not ipaddress.ip_address(address).is_loopback]
    if afar and own not in afar:  # the master's own name may resolve to loopback there
        own = address_towards(afar[0])
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address.partition("%")[0] == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if len(set(everyones)) > 1:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
                log.info("Hosts connect over %s", os.environ["GLOO_SOCKET_IFNAME"])
            return
