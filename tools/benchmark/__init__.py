"""SteadyTune beside a plain loop and diffusers' scripts, on one machine. See docs/performance.md."""

import os

os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "false"}
