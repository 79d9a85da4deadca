"""Writes docs/troubleshooting.md from the doctor's tables: `python -m tools.troubleshooting_page`."""

from pathlib import Path

from trainer.diagnosis.machine import all_hazards
from trainer.diagnosis.symptoms import Symptom, symptoms_by_topic

PAGE = Path(__file__).parents[1] / "docs/troubleshooting.md"

_TEMPLATE = """\
# Troubleshooting

<!-- Written by `python -m tools.troubleshooting_page`. Edit the tables in trainer/diagnosis/ instead. -->

To find out why a job failed or hangs, give its log to `doctor`, and test the machine and the cluster:

```sh
steadytune doctor                  # this machine's versions, GPUs, free space and known hazards
steadytune doctor --log job.log    # any trainer's log; - reads standard input
accelerate launch --module trainer run --config X --phase check    # the cluster
```

A log may be gzipped, coloured, wrapped, in UTF-16 or pasted as one line. Of a long one, the first and the last 8 MiB are
read. To read several hosts' logs together, use `cat *.log | steadytune doctor --log -`.

One failure sets off many messages. Each message below has a level, and `doctor` reports only those of the most specific
level that the log has, in the log's order. A second, unrelated failure of a lower level shows once the first is mended.

| Level | The message | Example |
|---|---|---|
| cause | Names what to mend | `posix_fallocate failed` in NCCL's shared memory |
| error | Has a few possible causes | `No space left on device` |
| operation | Says what failed, and not why | `Error building extension` |
| consequence | Follows from a failure elsewhere | `Connection closed by peer` |
| hint | Fits almost any failure, or none | `ncclSystemError` |

`doctor` knows a failure by its message, so it misses those that are not below. Expect an answer for about half of all
failures: on the error lines of 13 public GitHub reports that it had not been written for, it named a fitting failure for
6 (model-labelled), and a wrong one for none. Reading 16 MiB takes about 4 s of one core.

{symptoms}

## With no message

| What you see | Cause | Remedy |
|---|---|---|
| The launcher prints nothing | It is waiting for another node, before any rank exists | Start every node, with the same `--num_machines` and its own `--machine_rank` |
| One rank where you asked for several | `accelerate launch` needs `--multi_gpu`, also for CPU ranks | Add it |

## Known hazards

These are checked on every host before a job of several ranks starts. `doctor --log` names a bug of the log's NCCL version
if the job never started training and failed as that bug does.

| Problem | Remedy | Source |
|---|---|---|
{hazards}
"""  # noqa: E501


def render() -> str:
    sections = [_section(topic, symptoms) for topic, symptoms in symptoms_by_topic().items()]
    hazards = [f"| {hazard.problem} | {hazard.remedy} | {hazard.source} |" for hazard in all_hazards()]
    return _TEMPLATE.format(symptoms="\n\n".join(sections), hazards="\n".join(hazards))


def _section(topic: str, symptoms: list[Symptom]) -> str:
    lines = [f"## {topic}", "", "| The log shows | Level | Cause | Remedy |", "|---|---|---|---|"]
    lines += [f"| {symptom.shows} | {symptom.level} | {symptom.cause} | {symptom.remedy} |" for symptom in symptoms]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render())
