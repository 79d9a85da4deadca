"""A child process that watches its rank. If the rank freezes, it has the rank print its stacks, and then kills it.

The watchdog's threads would freeze with the rank, and a launcher would wait out its grace period. The child runs this
file as a script, so it may import only the standard library.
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
_STDIN = 0
_STDERR = 2


class Guardian:
    """The rank's handle on the child process."""

    def __init__(self, timeout: float, kill_message: str) -> None:
        """Start the child. It acts when `keep_alive` has not been called for a little over `timeout` seconds."""
        # This works while the GIL is held. faulthandler's own timer would also fire when a suspended job goes on,
        # and reading the stack of a thread that is running can crash the process.
        faulthandler.register(_PRINT_STACKS, file=_STDERR)
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(timeout), kill_message]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0)

    def keep_alive(self) -> None:
        with suppress(OSError, ValueError):
            self._process.stdin.write(b".")  # type: ignore[union-attr]

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
        faulthandler.unregister(_PRINT_STACKS)


def _guard(rank_pid: int, timeout: float, kill_message: str) -> None:
    # These signals are meant for the rank, which may take its time to stop.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, _PRINT_STACKS):
        signal.signal(number, signal.SIG_IGN)

    print_stacks_at = int(timeout) + 2
    kill_after = timeout + 1 + _GRACE_SECONDS
    silent_seconds = 0  # counted, not timed, so that time in which the whole job is suspended does not count
    while os.getppid() == rank_pid:
        readable, _, _ = select.select([_STDIN], [], [], 1)
        if readable:
            silent_seconds = 0
            if not os.read(_STDIN, 4096):  # the rank has closed the pipe
                return
            continue
        silent_seconds += 1
        if silent_seconds == print_stacks_at:
            os.kill(rank_pid, _PRINT_STACKS)
        elif silent_seconds > kill_after:
            os.kill(rank_pid, signal.SIGKILL)
            signal.alarm(2)  # ends this process if the console has stalled
            print(kill_message, file=sys.stderr)
            return


if __name__ == "__main__":
    _guard(rank_pid=int(sys.argv[1]), timeout=float(sys.argv[2]), kill_message=sys.argv[3])
