"""Kills a rank that has frozen. Its own watchdog freezes with it, and a launcher would wait out its grace period.

This file is also the guardian's program, so it imports only the standard library.
"""

import os
import select
import signal
import subprocess
import sys
from contextlib import suppress


class Guardian:
    def __init__(self, silent_seconds: float, last_words: str) -> None:
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(silent_seconds), last_words]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)

    def reassure(self) -> None:
        with suppress(OSError, ValueError):
            self._process.stdin.write(b".")  # type: ignore[union-attr]

    def dismiss(self) -> None:
        self._process.kill()
        self._process.communicate()


def _guard(rank: int, silent_seconds: float, last_words: str) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # these are for the rank, which may take its time
        signal.signal(number, signal.SIG_IGN)
    silent = 0  # counted, not timed, so that suspending the whole job is no silence
    while os.getppid() == rank:
        if select.select([0], [], [], 1)[0]:
            silent = 0
            if not os.read(0, 4096):
                return
        elif (silent := silent + 1) > silent_seconds:
            os.kill(rank, signal.SIGKILL)
            print(last_words, file=sys.stderr)
            return


if __name__ == "__main__":
    _guard(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
