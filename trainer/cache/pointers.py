"""Names, claims and receipts. Each is replaced in place, so it holds its checksum instead of being named after it."""

import json
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from trainer.base.digests import digest_values
from trainer.base.text import parse_json
from trainer.cache.layout import FILE_FORMAT, check_format
from trainer.storage import Location


class Pointer(BaseModel):
    """A file that names a manifest."""

    model_config = ConfigDict(extra="forbid")  # or a damaged "checksum" key would pass for a file that has none

    format: int = FILE_FORMAT
    manifest: Annotated[str, Field(pattern="^[0-9a-f]{32}$")]

    def to_bytes(self) -> bytes:
        values = self.model_dump()
        return json.dumps(values | {"checksum": digest_values(values)}).encode()


Kind = TypeVar("Kind", bound=Pointer)


def read_pointer(file: Location, kind: type[Kind]) -> Kind:
    """Raises ValueError if the file is damaged. One from an earlier release has no checksum."""
    values: Any = parse_json(file.read())
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise ValueError("it has no format")
    if "checksum" in values and values.pop("checksum") != digest_values(values):
        raise ValueError("it fails its checksum")
    check_format(values["format"], file)
    return kind.model_validate(values)
