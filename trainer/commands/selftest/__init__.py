"""`steadytune selftest`: short real runs of tiny models, which show what works on this machine.

`checks` lists them. `runner` starts a process for each, whose program is `worker`, and which does the work in `trial`.
"""
