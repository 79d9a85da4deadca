"""SIGTERM, SIGINT, SIGHUP and SIGUSR1, as an exception or as a request to stop at a good moment."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from trainer.base.errors import Interrupted

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


@dataclass
class StopRequest:
    signal_number: int = 0


@contextmanager
def signals_raise() -> Iterator[None]:
    received: list[int] = []

    def interrupt(number: int) -> None:
        # The terminal and the launcher each send a signal; the second must not interrupt the clean-up.
        if not received:
            received.append(number)
            raise Interrupted(number)

    with _handling(interrupt):
        yield


@contextmanager
def signals_deferred() -> Iterator[StopRequest]:
    request = StopRequest()

    def remember(number: int) -> None:
        request.signal_number = request.signal_number or number

    with _handling(remember):
        yield request


@contextmanager
def _handling(handler: Callable[[int], None]) -> Iterator[None]:
    hang_up = () if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else (signal.SIGHUP,)  # as under nohup
    numbers = (*_STOP_SIGNALS, *hang_up) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda received, _: handler(received)) for number in numbers}
    try:
        yield
    finally:
        for number, earlier in previous.items():
            signal.signal(number, earlier)
