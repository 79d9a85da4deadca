"""Ending a rank of a failed job."""

import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn


def exit_at_once(status: int, message: str) -> NoReturn:
    """Exit without Python's clean-up, which would wait for the process group and so for ranks that are gone."""
    # torchrun ends with a summary of its own, which blames whoever exited first. It quotes this file.
    if file := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": message, "timestamp": str(int(time.time()))}
        with suppress(OSError):
            Path(file).write_text(json.dumps({"message": {"message": message, "extraInfo": details}}))
    if sys.stderr.isatty():
        sys.stderr.write("\x1b[?25h")  # the progress bar has hidden the cursor
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
