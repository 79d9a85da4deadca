"""What a run has counted and measured so far. A checkpoint's marker holds it, so that a resume loses none of it."""

from dataclasses import dataclass, field

from pydantic import BaseModel


class Tally(BaseModel):
    """The counts of all steps up to `step`. They are the same on every rank."""

    step: int = 0
    samples: int = 0
    """The real samples of the steps that were applied, without padding."""

    loss_sum: float = 0
    """The sum of the finite losses since the last line of the log."""
    loss_count: int = 0

    skipped_steps: int = 0
    """The steps that changed nothing, because their gradient was not finite."""
    overflows: int = 0
    """Those of them that fp16's loss scale needed to find its level."""
    faulty_steps: int = 0
    """The others, since the data or the arithmetic last changed."""
    faulty_in_a_row: int = 0
    suspects: dict[int, int] = {}
    """For each sample, the number of faulty steps that held it since it was last in a step that was applied."""


class Health(BaseModel):
    """What the tests of the weights have shown. A test is the loss on a few samples, always with the same noise."""

    test: str = ""
    """A hash of all that determines the test but the weights. Losses can be compared only while it stays the same."""
    first_losses: list[float | None] = []
    """Each sample's loss in the first test, which is usually before training. None if it was not finite."""
    lowest_loss: float = 0
    """The lowest mean of any test."""
    latest_loss: float = 0
    """The mean of the latest test."""

    passed_step: int = 0
    """The newest checkpoint whose weights have passed."""
    sound_step: int = 0
    """The newest of those from which a later step got a finite gradient, or after which no step was due."""
    before_blow_up: int = 0
    """The newest checkpoint from before the loss blew up, if it has. It is not pruned."""
    has_recovered: bool = True
    """Whether the loss has reached a new low since then."""


@dataclass
class Progress:
    """The running loop's values. They are replaced and never changed in place, since a rescue may be reading them."""

    tally: Tally = field(default_factory=Tally)
    health: Health = field(default_factory=Health)
