"""Finding what installed packages have registered as plug-ins."""

from importlib.metadata import EntryPoint, entry_points
from typing import Any, Literal

from trainer.errors import UsageError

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
