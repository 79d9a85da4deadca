"""Which row to ship, and why."""

from collections.abc import Mapping
from typing import NamedTuple

from trainer.base.text import count
from trainer.commands.compare.runs import Row
from trainer.commands.compare.scores import Scores

_NOT_VALIDATED = "none of these rows has a validation loss, which is only taken at strength 1"
_LEAST_GAIN = 0.02  # in likeness
_CLOSE_ENOUGH = 0.9  # of the largest gain
_LEAST_DIVERSITY = 0.5  # of the training images' own


class Recommendation(NamedTuple):
    row: Row | None
    reason: str


def by_scores(scores: Mapping[Row, Scores], training_diversity: float | None) -> Recommendation:
    """The least training and strength that is about as like the subject as any, without copying or collapsing."""
    base = scores[Row(None)].likeness if Row(None) in scores else 0
    better = {row: own for row, own in scores.items() if row.run is not None and own.likeness - base >= _LEAST_GAIN}
    if not better:
        return Recommendation(
            None,
            f"None is clearly more like the training images than the base model, whose likeness is {base:.2f}. "
            "Check that the prompts name the subject, or train for longer.",
        )
    least = _LEAST_DIVERSITY * (training_diversity or 0)
    copying = {row for row, own in better.items() if own.copies}
    collapsed = {row for row, own in better.items() if own.diversity is not None and own.diversity < least} - copying
    if not (sound := {row: own.likeness - base for row, own in better.items() if row not in copying | collapsed}):
        return Recommendation(
            None,
            "All that have learnt the subject copy training images, or give nearly one picture for every seed. "
            "Try earlier steps or a lower --strength.",
        )
    close = [row for row, gain in sound.items() if gain >= _CLOSE_ENOUGH * max(sound.values())]
    row = min(close, key=lambda row: (row.step, abs(row.strength), -sound[row]))
    reasons = [
        f"Its likeness to the training images is {scores[row].likeness:.2f}, up from the base model's {base:.2f}, "
        "and none of its pictures copies one."
    ]
    if sound[row] < max(sound.values()):
        reasons.append(
            f"The highest, {base + max(sound.values()):.2f}, takes more training or strength for little more."
        )
    if copying:
        reasons.append(f"Left out for near-copies: {count(len(copying), 'row')}.")
    if collapsed:
        reasons.append(f"Left out for under half of the training images' diversity: {count(len(collapsed), 'row')}.")
    return Recommendation(row, " ".join(reasons))


def by_validation(losses: Mapping[Row, float], is_comparable: bool) -> Recommendation:
    """`losses` are those of the rows at strength 1, and of the base model."""
    if not (is_comparable and losses.keys() - {Row(None)}):
        lack = "the runs were validated differently" if losses and not is_comparable else _NOT_VALIDATED
        return Recommendation(None, f"There are no scores, and {lack}. Add --scores for a recommendation.")
    if (row := min(losses, key=lambda row: losses[row])).run is None:
        return Recommendation(
            None, "The validation loss was lowest before training. Add --scores for a second opinion."
        )
    return Recommendation(
        row,
        f"It has the lowest validation loss of these steps, {losses[row]:.4f}. "
        "That loss says little about likeness, which --scores measures.",
    )
