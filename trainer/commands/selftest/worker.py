"""The program of a check's process.

It imports the libraries and prints `READY`. Its turn then arrives on stdin, as a line of JSON with further environment
variables. It answers with its outcome, as JSON too.
"""

import gc
import json
import logging
import os
import sys
import traceback
from pathlib import Path

from trainer.base.errors import SteadyTuneError
from trainer.base.optional_imports import hide_extras
from trainer.base.text import brief
from trainer.commands.selftest.checks import CHECKS, REFERENCE, CheckOutcome

PREFIX = "selftest: "
"""What marks a line of the process's log as a message for the runner."""
READY = "ready"


def main(folder: str, name: str, *chosen_names: str) -> None:
    hide_extras()
    gc.disable()  # its repeated scans would take a third of the imports' time
    import trainer.run  # noqa: F401  now, and not in the check's own time
    from trainer.commands.selftest.trial import carry_out, make_references

    gc.freeze()
    gc.enable()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    checks = {check.name: check for check in CHECKS}
    _tell(READY)

    os.environ.update(json.loads(sys.stdin.readline()))
    try:
        if name == REFERENCE.name:
            outcome = make_references(Path(folder), [checks[chosen_name] for chosen_name in chosen_names])
        else:
            outcome = carry_out(checks[name], Path(folder))
    except Exception as error:
        traceback.print_exc()
        detail = str(error) if isinstance(error, SteadyTuneError) else f"{type(error).__name__}: {brief(error)}"
        outcome = CheckOutcome("failed", detail)
    _tell(json.dumps(outcome))
    os._exit(0)  # Python's clean-up may wait for a process group or a device that is stuck


def _tell(message: str) -> None:
    print(f"\n{PREFIX}{message}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
