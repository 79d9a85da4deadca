"""The environment of every test. The fixtures are in tests/fixtures.py."""

import gc
import os
import shutil
import tempfile
from pathlib import Path

from trainer.base.optional_imports import hide_extras

# Before torch is imported: one thread, so that this process and the ranks that it starts round alike.
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])),
    "TORCHINDUCTOR_VEC_ISA_OK": "0",  # scalar kernels compile in half the time
    "TORCHINDUCTOR_COMPILE_THREADS": "1",  # a pool would take longer to start than it saves
    "HF_ASSETS_CACHE": tempfile.mkdtemp(),  # gets what is unpacked from single files
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "DIFFUSERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "false",
    "HF_HUB_DISABLE_XET": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}
if not os.environ.get("TEST_ON_GPU"):
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


def pytest_configure(config):
    config.add_cleanup(lambda: shutil.rmtree(os.environ["HF_ASSETS_CACHE"], ignore_errors=True))
    if config.getoption("numprocesses", None):
        return  # this process only hands tests to the workers, which would all wait for it to import torch
    gc.disable()  # until the tests are collected, since it would slow the imports by half
    hide_extras()  # as every command does
    config.pluginmanager.import_plugin("tests.fixtures")
