"""Whatever a user does next, in whatever order, none of their files and no finished result is lost."""

import random
import shutil
from pathlib import Path

import pytest

import trainer
from tests.projects import photo, rarely, saved_steps, write_files
from trainer import UsageError
from trainer.cache.maintenance import prune_cache

ACTIONS = 14
FOREIGN = [
    "out/config.yaml",
    "out/notes.txt",
    "out/checkpoints/keep-me/weights.safetensors",
    "out/export/README.md",
    "out/export/mine.safetensors",
    "out/export/snapshots/mine.safetensors",
    "out/samples/mine.png",
    "models/pytorch_lora_weights.safetensors",
    "models/lora.comfy.safetensors",
    "models/pipeline/model_index.json",
    "models/0001-a-dog-0.png",
    "cache/shards/ab/mine.safetensors",
    "cache/manifests/mine/notes.json",
]


class User:
    def __init__(self, project, seed):
        self.project, self.chance = project, random.Random(seed)
        self.settings = {"train.steps": 2}
        self.foreign = {}
        """The content of each of the user's own files, by the place where it must still be."""
        self.results = {}
        """Where each finished result was first seen, by its content. It may move."""
        self.resumable = []
        """The renamed runs that had a checkpoint."""
        self.add_foreign_files()

    def add_foreign_files(self):
        for name in self.chance.sample(FOREIGN, 9):
            if not (file := self.project.folder / name).exists():
                write_files(self.project.folder, {name: (content := self.chance.randbytes(16))})
                self.foreign[file] = content

    def config(self, *overrides):
        return self.project.config(*(f"{key}={value}" for key, value in self.settings.items()), *overrides)

    def note(self, paths):
        for path in map(Path, paths):
            for file in [path] if path.is_file() else path.rglob("*.safetensors"):
                self.results.setdefault(file.read_bytes(), file)

    def run(self):
        result = trainer.train(self.config())
        self.note([*result.exports, result.checkpoint, *self.project.output.glob("export/step-*")])

    def extend(self):
        self.settings["train.steps"] += self.chance.randint(1, 2)
        self.run()

    def change_a_key(self):
        choices = {"optimizer.lr": [1e-3, 1e-2], "export.dtype": ["bf16", "fp32"], "seed": [0, 1]}
        key = self.chance.choice(list(choices))
        self.settings[key] = self.chance.choice(choices[key])
        self.run()

    def export(self):
        config = self.config(f"export.dtype={self.chance.choice(['bf16', 'fp16', 'fp32'])}")
        formats = self.chance.choice([["lora"], ["lora"], ["pipeline"]])
        self.note(trainer.export_checkpoint(config, formats=formats, **self._step_and_folder()))

    def sample(self):
        config = self.config(f"sample={{steps: 1, guidance: {self.chance.randint(2, 3)}}}")
        self.note(image.file for image in trainer.sample(config, "a dog", **self._step_and_folder()).images)

    def delete_checkpoints(self):
        folders = sorted(self.project.output.glob("checkpoints/step-*"), reverse=True)
        for folder in folders[: self.chance.choice([1, len(folders)])]:
            for file in folder.iterdir():
                self.results.pop(file.read_bytes(), None)
            shutil.rmtree(folder)

    def move_the_folder(self):
        old = self.project.output
        new = old.rename(old.with_name(f"moved-{self.chance.getrandbits(32)}"))
        moved = {file: new / file.relative_to(old) for file in self.foreign if file.is_relative_to(old)}
        self.foreign = {moved.get(file, file): content for file, content in self.foreign.items()}
        self.resumable += [new] if saved_steps(new) else []
        old.mkdir()
        self.add_foreign_files()
        photo(self.chance.getrandbits(32)).save(self.project.photos / "01.png")  # so that the next run has other data

    def prune(self):
        prune_cache(self.config(), forget=(), min_age_hours=0, dry_run=False)

    def _step_and_folder(self):
        step = self.chance.choice([None, *range(1, self.settings["train.steps"] + 1)])
        return {"checkpoint": step, "out": self.chance.choice([None, self.project.folder / "models"])}

    def check(self, story):
        for file, content in self.foreign.items():
            assert file.is_file() and file.read_bytes() == content, f"{file} is lost after {story}"
        present = {file.read_bytes() for file in self.project.folder.rglob("*") if file.is_file()}
        assert not [file for content, file in self.results.items() if content not in present], f"lost after {story}"


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("seed", [0, 1, *map(rarely, range(2, 6))])
def test_no_sequence_of_actions_loses_a_file_or_a_result(project, seed):
    project.set("train.global_batch_size=2", "checkpoint={every: 1, keep: 1}", "export.every=2", "report.html=false")
    user = User(project, seed)
    others = [user.change_a_key, user.export, user.sample, user.delete_checkpoints, user.move_the_folder, user.prune]
    actions = user.chance.sample(2 * [user.run, user.extend, *others], ACTIONS)
    story = []
    refused = []
    user.run()
    for action in [*actions, user.prune]:
        story.append(action.__name__)
        try:
            action()
        except UsageError:  # a refusal is allowed, if it loses nothing
            refused.append(action.__name__)
        user.check(story)
    assert len(refused) < ACTIONS / 2, "refusing everything would lose nothing, too"
    for folder in user.resumable:
        longer = user.config(f"output_dir={folder}", "train.steps=99", "train.max_minutes=1e-9")
        assert trainer.train(longer).resumed_from, story
