"""Choosing the network interface for communication between ranks."""

import ipaddress
import logging
import os
import socket
from collections.abc import Sequence

import psutil

from trainer.diagnosis.machine import nccl_environment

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


def choose_interface(own: str | None, all_addresses: Sequence[str | None]) -> None:
    """Set gloo's and NCCL's interface, from each rank's address on its route to the master.

    By default, gloo listens where the host name resolves, which is often loopback, and NCCL may pick a dead bridge.
    """
    routable = [address for address in all_addresses if address and not ipaddress.ip_address(address).is_loopback]
    if routable and own not in routable:  # on the master, its own name may resolve to loopback
        own = address_towards(routable[0])
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address.partition("%")[0] == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if len(set(all_addresses)) > 1:
                if "NCCL_SOCKET_IFNAME" not in nccl_environment():
                    os.environ["NCCL_SOCKET_IFNAME"] = f"={interface}"
                log.info("Hosts connect over %s", os.environ["GLOO_SOCKET_IFNAME"])
            return
