"""Starting, awaiting and ending a check's process."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

from trainer.commands.selftest import worker
from trainer.commands.selftest.checks import Check, Outcome

_IMPORT_SECONDS = 600  # from a cold network disk
_EXIT_SECONDS = 10


class CheckProcess:
    """It starts ahead of its turn, since the imports take longer than most checks. It uses no device until then."""

    def __init__(self, check: Check, chosen: Sequence[Check], folder: Path, environment: Mapping[str, str]) -> None:
        self._log = folder / f"{check.name}.log"
        command = [sys.executable, "-P", "-m", worker.__name__, str(folder), *(each.name for each in (check, *chosen))]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, bufsize=0
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    def await_imports(self) -> None:
        self._await(lambda: worker.READY in self._messages(), _IMPORT_SECONDS)

    def run(self, variables: Mapping[str, str], seconds: float) -> Outcome:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.write(f"{json.dumps(dict(variables))}\n".encode())
        self._await(lambda: False, seconds)
        status = self._process.poll()
        self.end()
        if told := [message for message in self._messages() if message != worker.READY]:
            return Outcome(*json.loads(told[-1]))
        if status is None:
            return Outcome("failed", f"it hung: no result after {seconds:g} s")
        ending = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        last_line = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return Outcome("failed", f"its process {ending}: {last_line}")

    def end(self) -> None:
        if self._process.poll() is None:
            with suppress(psutil.Error):
                for process in psutil.Process(self._process.pid).children(recursive=True):
                    process.kill()
            self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot be killed
            self._process.wait(_EXIT_SECONDS)

    def _messages(self) -> list[str]:
        return re.findall(rf"^{worker.PREFIX}(.+)$", self._log.read_text(errors="replace"), re.MULTILINE)

    def _await(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self._process.poll() is None and not condition() and time.monotonic() < deadline:
            time.sleep(0.05)
