"""`steadytune selftest`: short real runs of tiny models, which show what works on this machine."""
