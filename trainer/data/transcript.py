"""What a scan of the sources says, recorded so that a run that skips the scan can say it again."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainer.storage import without_secrets


class Message(NamedTuple):
    logger: str
    level: int
    text: str


@dataclass
class Transcript:
    messages: list[Message] = field(default_factory=list)
    is_repeatable: bool = True
    """Whether the same stamps and settings are sure to give the same outcome again."""


_current = ContextVar[Transcript | None]("transcript", default=None)


class TranscribedLogger(logging.LoggerAdapter[logging.Logger]):
    """The logger for messages about the data. A handler would miss those below this process's level."""

    def __init__(self, name: str) -> None:
        super().__init__(logging.getLogger(name))

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        if level >= logging.INFO and (transcript := _current.get()):
            text = str(msg) % args if args else str(msg)
            transcript.messages.append(Message(self.logger.name, level, without_secrets(text)))
        super().log(level, msg, *args, **kwargs)


@contextmanager
def transcribing() -> Iterator[Transcript]:
    token = _current.set(transcript := Transcript())
    try:
        yield transcript
    finally:
        _current.reset(token)


def mark_unrepeatable() -> None:
    """Note that the scan has met something that no stamp covers, such as an I/O error."""
    if transcript := _current.get():
        transcript.is_repeatable = False


def replay(messages: Iterable[Message]) -> None:
    for logger, level, text in messages:
        logging.getLogger(logger).log(level, "%s", text)
