"""Finding what installed packages have registered as plug-ins."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from trainer.base.errors import UsageError
from trainer.base.redaction import HIDDEN, hidden_keys

Kind = Literal["families", "losses", "callbacks"]


def plugin_names(kind: Kind) -> list[str]:
    return sorted(entry_points(group=f"steadytune.{kind}").names)


def load_plugin(kind: Kind, name: str, key: str) -> Any:
    """`key` is the config's, for messages."""
    found: list[EntryPoint] = list(entry_points(group=f"steadytune.{kind}", name=name))
    if not found:
        installed = ", ".join(plugin_names(kind)) or "none"
        raise UsageError(
            f"{key}: no installed package has `{name}` under the entry point steadytune.{kind}, only {installed}. "
            "Install it on every node."
        )
    if len(targets := sorted({point.value for point in found})) > 1:
        raise UsageError(f"{key}: `{name}` is both {' and '.join(targets)}. Uninstall one of their packages.")
    try:
        return found[0].load()
    except Exception as error:  # it runs another package's code
        raise UsageError(f"{key}: the plug-in `{name}` ({targets[0]}) cannot be imported: {error!r}") from None


def check_options_are_given(options: object, key: str) -> None:
    """Refuse the options of a run's own config.yaml, in which the plug-in would take the stand-ins for real values."""
    if hidden := hidden_keys(options, key):
        raise UsageError(
            f"{hidden[0]} is {HIDDEN}, since a run stores no text of a plug-in's options. "
            f"Use the config that the run began with, or add --set {hidden[0]}=VALUE."
        )
