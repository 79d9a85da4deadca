"""Disks that are really full, read-only or unreadable, also for root."""

import ctypes
import struct
import subprocess
from contextlib import contextmanager
from functools import cache, partial

import pytest

_MOUNT_NAMESPACE = 0x20000
_CAPABILITIES_VERSION = 0x20080522
_OVERRIDE_PERMISSIONS = 0b110  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH


@contextmanager
def permissions_enforced():
    """This thread, and those that it starts, obey the modes of files."""
    libc, header = ctypes.CDLL(None), struct.pack("Ii", _CAPABILITIES_VERSION, 0)
    before = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, before) == 0
    assert libc.capset(header, (ctypes.c_uint32 * 6)(before[0] & ~_OVERRIDE_PERMISSIONS, *before[1:])) == 0
    try:
        yield
    finally:
        assert libc.capset(header, before) == 0


@contextmanager
def with_mode(mode, *paths):
    before = {path: path.stat().st_mode for path in paths}
    for path in paths:
        path.chmod(mode)
    try:
        with permissions_enforced():
            yield
    finally:
        for path, original_mode in before.items():
            path.chmod(original_mode)


def fail_reads(file):
    """Reading the file gives EIO, as on a bad sector."""
    file.unlink()
    file.symlink_to("/proc/self/mem")


def small_disk(folder, kilobytes):
    """A ForkedJob's `prepare`: only that job sees the mount."""
    folder.mkdir(parents=True, exist_ok=True)
    return _mounting(["-t", "tmpfs", "-o", f"size={kilobytes}k", "tmpfs", folder])


def read_only(folder):
    return _mounting(["--bind", "-o", "ro", folder, folder])


def _mounting(arguments):
    if not _can_mount():
        pytest.skip("needs the right to mount")
    return partial(_mount, arguments)


@cache
def _can_mount():
    return subprocess.run(["unshare", "--mount", "true"], capture_output=True, timeout=20).returncode == 0


def _mount(arguments):
    assert ctypes.CDLL(None).unshare(_MOUNT_NAMESPACE) == 0
    for each in (["--make-rprivate", "/"], arguments):
        subprocess.run(["mount", *each], check=True, timeout=20)
