"""The device's random generators. As on a GPU, a seed gives other numbers than it does on the host."""

from contextlib import contextmanager
from functools import cache

import torch

from tests.simulated import NAME
from tests.simulated.streams import index_of

_HostGenerator = torch.Generator
_SALT = 0x5EED
_ours = set()
"""The addresses of the device's generators. A kernel gets a new Python object for one, of torch's own class."""


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class Generator(_HostGenerator, metaclass=_AnyGenerator):
    """Stands in for `torch.Generator`, which cannot make one for a device that is written in Python."""

    def __new__(cls, device="cpu"):
        if torch.device(device).type != NAME:
            return _HostGenerator(device)
        generator = super().__new__(cls)
        generator._device = torch.device(NAME, index_of(device))
        return generator

    def __init__(self, device):
        _ours.add(self._cdata)

    def __del__(self, ours=_ours):  # globals are gone when Python exits
        ours.discard(self._cdata)

    @property
    def device(self):
        return self._device

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ _SALT)

    def initial_seed(self):
        return super().initial_seed() ^ _SALT


def is_on_device(generator):
    return generator._cdata in _ours


@cache
def default_generator(index):
    return Generator(torch.device(NAME, index)).manual_seed(0)


@contextmanager
def drawing_on_device(index):
    """Within the block, a CPU kernel that is given no generator draws from that device's default one."""
    host, own = torch.default_generator, default_generator(index)
    before = host.get_state()
    host.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(host.get_state())
        host.set_state(before)


def install():
    torch.Generator = Generator
