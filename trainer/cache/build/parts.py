"""Preprocessing as independent jobs, which meet only through the cache."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from trainer.base.errors import UsageError
from trainer.storage import Location

Item = TypeVar("Item")


@dataclass(frozen=True)
class JobPart:
    number: int
    """The job's number, counted from 0."""
    total: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `--shard`. `N/N` is `0/N`, so that jobs may be numbered from 0 or from 1."""
        match = re.fullmatch(r"\s*(\d{1,6})\s*/\s*(\d{1,6})\s*", text)
        if not match or int(match[1]) > int(match[2]) or int(match[2]) == 0:
            raise UsageError(f"--shard takes I/N, with I from 0 to N-1 or from 1 to N, such as 3/8. It is {text}.")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    def of_files(self, files: Sequence[Item]) -> list[Item]:
        """This job's files. With fewer files than jobs, several jobs get the same one."""
        return list(files[self.number % len(files) :: self.total]) if files else []

    def of_images(self, images: Sequence[Item], files: int) -> list[Item]:
        """This job's share of the images in its files. `files` is the number of files in all jobs together."""
        sharing = range(self.number % max(files, 1), self.total, max(files, 1))
        position = sharing.index(self.number)
        return list(images[len(images) * position // len(sharing) : len(images) * (position + 1) // len(sharing)])


@dataclass(frozen=True)
class FinishedJobs:
    """The jobs that have finished. It only decides who commits: that job checks every sample itself."""

    folder: Location
    part: JobPart

    def begin(self) -> None:
        (self.folder / str(self.part.number)).remove()

    def finish(self) -> list[int]:
        """Returns the jobs that have not finished yet."""
        (self.folder / str(self.part.number)).write(b"done")
        finished = {file.path for file in self.folder.files()}
        return [number for number in range(self.part.total) if str(number) not in finished]

    def clear(self) -> None:
        self.folder.remove()
