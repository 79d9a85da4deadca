"""The interface of a callback: work between two steps. Plug-ins import these names from `trainer.plugins`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from trainer.config import Config


@dataclass(frozen=True, kw_only=True)
class Step:
    """What `Callback.on_step` gets."""

    number: int
    """The step that has just ended, counted from 1."""
    steps: int
    """The number of the run's last step."""
    config: Config
    weights: Mapping[str, Tensor]
    """Copies of the trained weights by name, whole and on the CPU. Empty unless the callback `needs_weights`."""
    trainer: Any = None
    """The running `Trainer`, for a callback that `runs_on_every_rank`. Unlike the fields above, it is not stable."""


class Callback(ABC):
    """Work between two steps, which must not change the model. Validation, snapshots and samples are callbacks too.

    A plug-in's is built from the keyword arguments under its name in the config's `callbacks`.
    """

    every: int = 100
    """It runs after every so many steps, and after the last."""
    needs_weights: bool = False
    """Whether it reads `Step.weights`, which must be gathered from all ranks first."""

    # Of the rest, only `on_step` is stable across releases.
    runs_before_training: ClassVar[bool] = False
    """Whether it also runs at step 0."""
    runs_on_every_rank: ClassVar[bool] = False
    """By default only rank 0 runs it, and its failure costs a warning. One that runs on every rank may use collectives,
    so its failure ends the run. It stores its own results, and answers `has_results_for`."""

    @abstractmethod
    def on_step(self, step: Step) -> Mapping[str, float] | None:
        """Do the callback's work. The numbers that it returns go to the report and the trackers."""

    def before_model_loads(self, reader: Any, device: Any) -> None:  # noqa: B027
        """Do what needs the device to itself, such as encoding prompts. `reader` reads the cache."""

    def has_results_for(self, step: int) -> bool:
        """Whether an earlier start has finished this step's work. If not, a resume from that step runs it again."""
        return False
