"""The bytes that a node sends in a step, by strategy: `python -m tools.link_bytes FOLDER`, as root.

Two network namespaces fully fine-tune a small FLUX.1 in bf16, with one micro-batch for each rank. The difference
between a longer run and a shorter one leaves out the start and the last save. A node has one rank, and then two, with
which `fsdp2` keeps a copy of the model in each node.
"""

import sys
from itertools import product
from pathlib import Path

from tests.nodes import Nodes
from tests.projects import Project, photo, saved, sets
from trainer.config.combinations import STRATEGIES
from trainer.demo.model import build_tiny_flux1

_SHORT_RUN_STEPS = 2
_LONG_RUN_STEPS = 5
_DTYPES = ("fp32", "bf16")


def main(folder: Path) -> None:
    photos = folder / "photos"
    photos.mkdir(parents=True)
    photo(0).save(photos / "a.png")
    build_tiny_flux1([], width=256).save_pretrained(folder / "model")
    project = Project(folder, folder / "model", photos).set("data.sources.0.caption=a", "model.max_tokens=8")
    project.set("method=full", "train={batch_size: 1, global_batch_size: null, precision: bf16}", "checkpoint.every=99")
    weights = sum(tensor.numel() for tensor in saved(project.train("train.steps=1"), 1).values())
    print(f"Bytes a step for each of {weights:,} trained weights")
    with Nodes(folder) as nodes:

        def sent(per_node: int, strategy: str, dtype: str, steps: int) -> int:
            before = nodes.bytes_sent(1)
            settings = sets(
                f"distributed={{strategy: {strategy}, gradient_dtype: {dtype}, probe: false}}",
                f"train.steps={steps}",
                f"output_dir={folder}/{per_node}-{strategy}-{dtype}-{steps}",
            )
            with nodes.started_ranks(project.file, *settings, per_node=per_node) as jobs:
                for job in jobs:
                    job.finish()
            return int(nodes.bytes_sent(1) - before)

        cases = [*product([1], STRATEGIES, _DTYPES), *product([2], ["fsdp2"], _DTYPES)]
        for per_node, strategy, dtype in cases:
            in_long_run = sent(per_node, strategy, dtype, _LONG_RUN_STEPS)
            in_short_run = sent(per_node, strategy, dtype, _SHORT_RUN_STEPS)
            in_a_step = (in_long_run - in_short_run) / (_LONG_RUN_STEPS - _SHORT_RUN_STEPS)
            print(per_node, strategy, dtype, f"{in_a_step / weights:.1f}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
