"""Known failures and their remedies, which a job's start-up checks and `steadytune doctor` both use.

`machine.py` describes a host and finds the hazards of its set-up, `gpus.py` says why torch cannot use its GPUs, and
`symptoms.py` recognises failures in a log. docs/troubleshooting.md is generated from the two YAML tables.
"""
