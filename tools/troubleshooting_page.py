"""Writes docs/troubleshooting.md from the doctor's tables: `python -m tools.troubleshooting_page`."""

from pathlib import Path

from trainer.diagnosis.hazards import all_hazards
from trainer.diagnosis.symptoms import all_symptoms

PAGE = Path(__file__).parents[1] / "docs/troubleshooting.md"

_TEMPLATE = """\
# Troubleshooting

<!-- Written by `python -m tools.troubleshooting_page`. Edit the tables in trainer/diagnosis/ instead. -->

```sh
steadytune doctor                  # this machine's versions, GPUs, free space and known hazards
steadytune doctor --log job.log    # any trainer's log; - reads standard input
accelerate launch train.py --config X --phase check    # the cluster
```

A log may be gzipped, or pasted as one line. Of a long one, the first and the last 8 MiB are read.

## By symptom

| The log shows | Cause | Remedy |
|---|---|---|
{symptoms}

## With no message

| What you see | Cause | Remedy |
|---|---|---|
| The launcher prints nothing | It is waiting for another node, before any rank exists | Start every node, with the same `--num_machines` and its own `--machine_rank` |
| One rank where you asked for several | `accelerate launch` needs `--multi_gpu`, also for CPU ranks | Add it |

## Known hazards

These are checked on every host before a job of several ranks starts.

| Problem | Remedy | Source |
|---|---|---|
{hazards}
"""  # noqa: E501


def render() -> str:
    return _TEMPLATE.format(
        symptoms="\n".join(f"| {s.shows} | {s.cause} | {s.remedy} |" for s in all_symptoms()),
        hazards="\n".join(f"| {h.problem} | {h.remedy} | {h.source} |" for h in all_hazards()),
    )


if __name__ == "__main__":
    PAGE.write_text(render())
