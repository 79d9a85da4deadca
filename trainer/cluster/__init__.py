"""The ranks of a job: how they find each other, talk without a process group, and end together when one fails.

`control_plane.join_job` is the place to start reading. It takes this process's rank from `topology` and its GPU from
`device`, meets the other ranks in `rendezvous`, and starts the `watchdog`.
"""
