"""The limit on what a compressed file may expand to, which archives, tables and metadata files share.

A few kilobytes can stand for gigabytes, so a limit on the size of a file protects nothing. Each reader works out what
its file expands to, and checks that before it takes the memory.
"""

from typing import NamedTuple

from trainer.base.text import size

ALWAYS_ALLOWED_BYTES = 100_000_000
MAX_RATIO = 100
VALUE_BYTES = 64
"""About what Python takes for one cell of a table, besides its text."""
ROW_BYTES = 512
"""About what Python takes for one row, besides its cells."""


class ExpandsTooFar(ValueError):
    pass


class ExpansionLimit(NamedTuple):
    most_bytes: int

    @classmethod
    def of_file(cls, stored_bytes: int, extra_bytes: int = 0) -> "ExpansionLimit":
        return cls(max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * stored_bytes) + extra_bytes)

    def check(self, expanded_bytes: int) -> None:
        if expanded_bytes > self.most_bytes:
            raise ExpandsTooFar(
                f"it expands to over {size(self.most_bytes)}, which is the limit for a file of its size"
            )
