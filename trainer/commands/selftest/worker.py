"""A check's process. It imports the libraries, and then waits for its turn, which arrives as one line of JSON."""

import json
import logging
import os
import sys
import traceback
from pathlib import Path

from trainer.base.errors import SteadyTuneError
from trainer.base.extras import hide_extras
from trainer.base.text import brief
from trainer.commands.selftest.checks import CHECKS, REFERENCE, Outcome

PREFIX, READY = "selftest: ", "ready"


def main(folder: str, name: str, *chosen: str) -> None:
    hide_extras()
    from trainer.commands.selftest.trial import carry_out, make_references

    logging.basicConfig(level=logging.INFO, format="%(message)s")
    checks = {check.name: check for check in CHECKS}
    _tell(READY)
    os.environ.update(json.loads(sys.stdin.readline()))
    try:
        if name == REFERENCE.name:
            outcome = make_references(Path(folder), [checks[each] for each in chosen])
        else:
            outcome = carry_out(checks[name], Path(folder))
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome(
            "failed", str(error) if isinstance(error, SteadyTuneError) else f"{type(error).__name__}: {brief(error)}"
        )
    _tell(json.dumps(outcome))
    os._exit(0)  # Python's clean-up may wait for a process group or a device that is stuck


def _tell(message: str) -> None:
    print(f"\n{PREFIX}{message}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
