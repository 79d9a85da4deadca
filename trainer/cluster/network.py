"""Which network interface ranks should talk over."""

import ipaddress
import os
import socket

import psutil


def choose_gloo_interface(*, one_host: bool) -> None:
    """Left alone, gloo listens where the host name resolves, which is often loopback."""
    if "GLOO_SOCKET_IFNAME" in os.environ:
        return
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((os.environ["MASTER_ADDR"], 1))  # looks up the route and sends nothing
        except OSError:
            return
        own_address = probe.getsockname()[0]
    if ipaddress.ip_address(own_address).is_loopback and not one_host:
        return
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == own_address for address in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = interface
