"""What the fork server imports once, so that no forked rank has to."""

import gc
import importlib

from PIL import Image

from trainer.base.optional_imports import hide_extras

hide_extras()
gc.disable()
for name in (
    "trainer.run",
    "trainer.cli",
    "tests.faults",
    "trainer.sampling",
    "diffusers.pipelines.flux.pipeline_flux",
    "trainer.parallel.engines.fsdp",
    "trainer.parallel.engines.zero",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # which every ZeRO run imports, and with it the compiler
    "diffusers.pipelines.stable_diffusion_xl.pipeline_stable_diffusion_xl",
    "pandas",
    "pillow_heif",
    "s3fs",
    "torch.utils.cpp_extension",
):
    importlib.import_module(name)
importlib.import_module("deepspeed.ops").__compatible_ops__  # noqa: B018  its first use probes the CPU for a second
importlib.import_module("diffusers").EulerDiscreteScheduler().compatibles  # noqa: B018  imports every scheduler
Image.init()
gc.freeze()  # or each collection would walk, and so copy, all that the imports made
gc.enable()
