"""Streams and events. Every kernel runs at once, and vector clocks record what a real device would have to order."""

import itertools
import threading
import time
import weakref

import torch

from tests.simulated import NAME, trace

_numbers, _streams = itertools.count(), weakref.WeakSet()
_known_to_host = {}
"""For each stream, how many of its launches the host has waited for."""


class _ThreadState:
    """As in CUDA, a new thread starts on device 0, and on each device's default stream."""

    def __init__(self):
        self.index, self.streams = 0, {}


_states = weakref.WeakKeyDictionary()


def thread_state():
    is_autograds = torch._C._current_graph_task_id() != -1  # its threads take over the caller's device and stream
    thread = threading.main_thread() if is_autograds else threading.current_thread()
    return _states.get(thread) or _states.setdefault(thread, _ThreadState())


def index_of(device=None):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return thread_state().index if index is None else index


class Stream:
    def __init__(self, device=None, priority=0):
        self.device_index, self.stream_id = index_of(device), next(_numbers)
        self.device = torch.device(NAME, self.device_index)
        self.clock = {self: 0}
        """For each stream, how many of its launches end before this stream's next one begins."""
        self.freed = {}
        """For each other stream, its last launch on memory that has since gone back to this stream's pool."""
        self.capture = None
        self._outer = []
        _streams.add(self)

    def __repr__(self):
        return f"stream {self.stream_id}"

    def __enter__(self):
        self._outer.append(current_stream(self.device))
        set_stream(self)
        return self

    def __exit__(self, *_):
        set_stream(self._outer.pop())

    def launch(self):
        self.clock[self] += 1
        return self.clock[self]

    def runs_after(self, other, launch):
        return launch <= max(self.clock.get(other, 0), _known_to_host.get(other, 0))

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, other):
        _merge(self.clock, other.clock)

    def query(self):
        return self.record_event().query()

    def synchronize(self, reason="Stream.synchronize"):
        trace.announce(trace.HOST_WAIT, reason)
        _merge(_known_to_host, self.clock)


class Event:
    def __init__(self, device=None, *, enable_timing=False, blocking=False, interprocess=False):
        self._clock, self._has_timing, self._time = {}, enable_timing, None

    def record(self, stream=None):
        self._clock, self._time = (stream or current_stream()).clock.copy(), time.perf_counter()

    def wait(self, stream=None):
        _merge((stream or current_stream()).clock, self._clock)

    def query(self):
        _merge(_known_to_host, self._clock)
        return True

    def synchronize(self):
        trace.announce(trace.HOST_WAIT, "Event.synchronize")
        self.query()

    def elapsed_time(self, end):
        if not (self._has_timing and end._has_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if any(launch > _known_to_host.get(stream, 0) for stream, launch in end._clock.items()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._time - self._time)


_defaults = {}


def default_stream(device=None):
    index = index_of(device)
    return _defaults.get(index) or _defaults.setdefault(index, Stream(index))


def current_stream(device=None):
    index = index_of(device)
    return thread_state().streams.get(index) or default_stream(index)


def set_stream(stream):
    thread_state().streams[stream.device_index] = stream


def synchronize(device=None):
    trace.announce(trace.HOST_WAIT, "synchronize")
    for stream in list(_streams):
        _merge(_known_to_host, stream.clock)


def _merge(clock, other):
    for stream, launch in other.copy().items():
        clock[stream] = max(clock.get(stream, 0), launch)
