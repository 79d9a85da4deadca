"""A child process that has its rank print its stacks if the rank freezes, and then kills it.

The watchdog would freeze too, and a launcher would wait out its grace period. Run as a script: standard library only.
"""

import faulthandler
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress

_PRINT_STACKS = signal.SIGUSR2
_GRACE_SECONDS = 5  # so that the other ranks report a frozen rank before it is killed


class Guardian:
    def __init__(self, silent_seconds: float, kill_message: str) -> None:
        # This works while the GIL is held. faulthandler's own timer would also fire when a suspended job goes on,
        # and reading the stack of a thread that is running can crash the process.
        faulthandler.register(_PRINT_STACKS, file=2)
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(silent_seconds), kill_message]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)

    def keep_alive(self) -> None:
        with suppress(OSError, ValueError):
            self._process.stdin.write(b".")  # type: ignore[union-attr]

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
        faulthandler.unregister(_PRINT_STACKS)


def _guard(rank_pid: int, silent_seconds: float, kill_message: str) -> None:
    # These are for the rank, which may take its time.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, _PRINT_STACKS):
        signal.signal(number, signal.SIG_IGN)
    silent = 0  # counted, not timed, so that time in which the whole job is suspended does not count
    while os.getppid() == rank_pid:
        if select.select([0], [], [], 1)[0]:
            silent = 0
            if not os.read(0, 4096):
                return
        elif (silent := silent + 1) == int(silent_seconds) + 2:
            os.kill(rank_pid, _PRINT_STACKS)
        elif silent > silent_seconds + 1 + _GRACE_SECONDS:
            os.kill(rank_pid, signal.SIGKILL)
            signal.alarm(2)  # ends this process if the console has stalled
            print(kill_message, file=sys.stderr)
            return


if __name__ == "__main__":
    _guard(int(sys.argv[1]), float(sys.argv[2]), sys.argv[3])
