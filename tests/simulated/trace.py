"""What the device is asked to do, for tests that listen."""

from contextlib import contextmanager

KERNEL, COLLECTIVE, UPLOAD, HOST_WAIT, REPLAY = "kernel", "collective", "upload", "host wait", "replay"

_listeners = []


def announce(kind, detail):
    for listener in _listeners:
        listener(kind, detail)


@contextmanager
def listening(listener):
    """`listener(kind, detail)` is called on the thread that asks, and may raise."""
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
