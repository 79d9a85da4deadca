"""Messages and progress on standard error: bars on a terminal, plain lines anywhere else."""

import copy
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainer.base import activity
from trainer.base.redaction import printable, printable_line, without_secrets

log = logging.getLogger(__name__)

SHOWN_BY_BAR = {"shown_by_bar": True}
"""The `extra` for a log record that the progress bar makes redundant on a terminal."""

_QUIET_SECONDS = 15  # without a terminal, a line of progress follows this much silence
_LABELS = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "red")}


def describe_time_left(phase: activity.Phase) -> str:
    """The end of a line of progress, such as `  0:12:30 left`. Empty while there is no estimate."""
    seconds = phase.seconds_left()
    return "" if seconds is None else f"  {timedelta(seconds=round(seconds))} left"


@contextmanager
def reporting_to_console(rank: int) -> Iterator[None]:
    """Log to standard error: progress and messages on rank 0, and only warnings and errors on the other ranks."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    draws_bars = rank == 0 and console.is_interactive
    handler = _Handler(console, f"[rank {rank}] " if rank else "", draws_bars)
    logger = logging.getLogger("trainer")
    with ExitStack() as stack:
        logger.addHandler(handler)
        logger.setLevel(logging.WARNING if rank else logging.INFO)
        stack.callback(logger.removeHandler, handler)
        if draws_bars:
            stack.enter_context(Live(console=console, get_renderable=_draw_bar, transient=True, redirect_stdout=False))
        elif rank == 0:
            finished = threading.Event()
            threading.Thread(target=_write_progress_lines, args=(handler, finished), daemon=True).start()
            stack.callback(finished.set)
        yield


class _Handler(logging.Handler):
    def __init__(self, console: Console, prefix: str, draws_bars: bool) -> None:
        super().__init__()
        self._console = console
        self._prefix = prefix
        self._draws_bars = draws_bars
        self.last_output = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if self._draws_bars and getattr(record, "shown_by_bar", False):
            return
        label, style = _LABELS.get(record.levelno, ("", ""))
        message = self.format(_with_one_line_arguments(record))
        message = printable(without_secrets(message))
        self._console.print(Text.assemble(self._prefix, (label, style), message), soft_wrap=True)
        self.last_output = time.monotonic()


def _with_one_line_arguments(record: logging.LogRecord) -> logging.LogRecord:
    """A copy of the record in which a newline in a `%s`, such as a file's name, shows as `\\n`.

    A record that is nothing but `%s` passes on a finished message, which keeps its lines.
    """
    arguments = record.args
    if record.msg == "%s" or not isinstance(arguments, tuple):
        return record
    record = copy.copy(record)  # other handlers get the same record
    record.args = tuple(printable_line(str(value)) if "\n" in str(value) else value for value in arguments)
    return record


def _describe_count(phase: activity.Phase) -> str:
    if not phase.total:
        return f"{timedelta(seconds=round(time.monotonic() - phase.started))} so far"
    return f"{phase.done_by_all:,}/{phase.total:,}  {phase.note}".rstrip() + describe_time_left(phase)


def _title(phase: activity.Phase) -> str:
    return phase.name[0].upper() + phase.name[1:]


def _draw_bar() -> RenderableType:
    phase = activity.current()
    row = Table.grid(padding=(0, 2))
    bar = ProgressBar(total=phase.total or None, completed=phase.done_by_all, width=20)
    row.add_row(Text(printable_line(_title(phase))), bar, Text(printable_line(_describe_count(phase))))
    return row


def _write_progress_lines(handler: _Handler, finished: threading.Event) -> None:
    while not finished.wait(1):
        if time.monotonic() - handler.last_output > _QUIET_SECONDS:
            phase = activity.current()
            log.info("%s  %s", _title(phase), _describe_count(phase))
