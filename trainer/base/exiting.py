"""Ending a process whatever its libraries, its console or the other ranks are doing."""

import atexit
import json
import logging
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from trainer.base.concurrency import Background
from trainer.base.redaction import printable
from trainer.base.streams import finish_streams

log = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 3
_CLEAN_UP_SECONDS = 10


def exit_at_once(status: int, message: str, *, log_it: bool = False) -> NoReturn:
    """Exit without Python's clean-up, which would wait for the process group and so for ranks that are gone."""
    try:
        Background().submit(_say_last_words, message, log_it).result(_LAST_WORDS_SECONDS)
    finally:
        os._exit(status)


def limit_clean_up(status: int) -> None:
    """Bound the exit handlers registered so far. A tracker's may wait for its server without end."""
    is_exiting = threading.Event()

    def enforce() -> None:
        is_exiting.wait()
        time.sleep(_CLEAN_UP_SECONDS)
        os._exit(status)

    threading.Thread(target=enforce, daemon=True).start()  # now, since Python starts no thread once it is exiting
    atexit.register(is_exiting.set)


def _say_last_words(message: str, log_it: bool) -> None:
    # torchrun ends with a summary of its own, which blames whoever exited first. It quotes this file.
    if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        quoted = printable(message)
        details = {"py_callstack": quoted, "timestamp": str(int(time.time()))}
        with suppress(OSError):
            Path(file).write_text(json.dumps({"message": {"message": quoted, "extraInfo": details}}))
    if log_it:
        log.error("%s", message)
    if sys.stderr.isatty():
        sys.stderr.write("\x1b[?25h")  # the progress bar has hidden the cursor
    for stream in (sys.stderr, sys.stdout):
        stream.flush()
    finish_streams()
