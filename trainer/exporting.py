import logging

import torch

from trainer import demo
from trainer.checkpoint.output import Output
from trainer.export import exporting
from trainer.export.exporting import export_checkpoint  # noqa FORWARD
from trainer.families import Family
from trainer.training.plan import RunPlan

log = logging.getLogger(__name__)


def export_run(plan: RunPlan, family: Family, output: Output, device: torch.device) -> list[str]:
    config = plan.config
    exported = exporting.export_run(config, family, output, plan.steps, plan.provenance.samples - len(plan.held_out))
    paths = list(exported.paths)
    if config.demo:
        paths.append(demo.generate_samples(config, device))
        log.info("Wrote %s", paths[-1])
    if config.report.html:
        log.info("The report is %s", output.root / "report.html")
    exporting.upload_best(config.export, exported)
    return paths
