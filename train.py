"""`steadytune run`, as a script for `accelerate launch`, `torchrun` and `deepspeed`."""

import sys

from trainer.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
