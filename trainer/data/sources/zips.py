"""Zip archives, read in place as if they were folders. No member is ever extracted."""

import io
import lzma
import posixpath
import zipfile
import zlib
from contextlib import suppress
from functools import lru_cache

from trainer.data.sources.base import Found, extension
from trainer.data.transcript import mark_unrepeatable
from trainer.results import Skipped
from trainer.storage import DiskError, FileInfo, Location
from trainer.storage.base import is_hidden
from trainer.storage.streams import RangeReader

_BUFFER_BYTES = 64 << 10
_UTF8_FLAG = 0x800
# A password or an unknown compression gives a RuntimeError, and bzip2's damage an OSError.
_ERRORS = (zipfile.BadZipFile, EOFError, OSError, RuntimeError, ValueError, lzma.LZMAError, zlib.error)


def is_zip(path: str) -> bool:
    return extension(path) == "zip"


def with_members(found: Found) -> Found:
    """The source's files, with each zip replaced by its members."""
    files, unreadable, archives = [], list(found.unreadable), dict[str, FileInfo]()
    for file in found.files:
        if not is_zip(file.path or found.root.label):
            files.append(file)
            continue
        try:
            _, members = _open(found.location, file)
        except (*_ERRORS, DiskError) as error:
            if isinstance(error, OSError | DiskError):
                mark_unrepeatable()
            reason = error.reason if isinstance(error, DiskError) else f"it is damaged or cut short: {error}"
            unreadable.append(Skipped(found.name(file.path).rstrip("/"), reason))
            continue
        files += [file._replace(path=path, size=member.file_size) for path, member in members.items()]
        archives |= dict.fromkeys(members, file)
    return found._replace(files=sorted(files), unreadable=tuple(unreadable), archives=archives)


def read_file(folder: Location, path: str, archive: FileInfo | None, most: int | None = None) -> bytes:
    """A source's file, or its first `most` bytes, from the folder or from the zip that holds it."""
    if archive is None:
        file = folder / path if path else folder
        return file.read() if most is None else file.read_range(0, most)
    try:
        opened, members = _open(folder, archive)
        with opened.open(members[path]) as member:
            return member.read(most or members[path].file_size + 1)  # bounded, as the header may understate its size
    except (*_ERRORS, KeyError) as error:
        reason = "it needs a password" if "password" in str(error) else error
        raise ValueError(f"it cannot be read from the zip: {reason}") from None


@lru_cache(maxsize=8)  # the archive's stamp is part of the key, and a RangeReader keeps no file open
def _open(folder: Location, archive: FileInfo) -> tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]:
    reader = RangeReader(folder / archive.path if archive.path else folder, archive.size)
    opened = zipfile.ZipFile(io.BufferedReader(reader, _BUFFER_BYTES))
    named = ((_name(member), member) for member in opened.infolist() if member.file_size or not member.is_dir())
    return opened, {
        posixpath.join(archive.path, name): member for name, member in named if not any(map(is_hidden, name.split("/")))
    }


def _name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        with suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            name = name.encode("cp437").decode()
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")
