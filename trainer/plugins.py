"""All that a plug-in imports. These names are stable across releases, and docs/plugins.md describes them.

A package registers its classes and functions under the entry points `steadytune.families`, `steadytune.losses` and
`steadytune.callbacks`.
"""

from trainer.callback import Callback, Step
from trainer.families.base import DenoiserBatch as Batch
from trainer.families.base import Family
from trainer.families.base import SampleRequest as Request
from trainer.families.tokens import pack, unpack

__all__ = ["Batch", "Callback", "Family", "Request", "Step", "pack", "unpack"]
