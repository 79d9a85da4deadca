"""A small run to vary, and ways to look at what it wrote."""

import json
import shutil

import numpy as np
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

import trainer
from trainer.cache.layout import Cache
from trainer.cache.manifest import newest_manifest
from trainer.cache.reader import CacheReader

SIZES = [(64, 64)] * 5 + [(120, 70)] * 5 + [(50, 90)]
CAPTIONS = ["a photo of a dog", "a cat", "une théière, bleue", "a photo of a vase on a table", "berries"]


def photo(seed, size=(64, 64)):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


class Project:
    def __init__(self, folder, model, photos):
        self.folder, self.model, self.photos = folder, model, photos
        self.output, self.cache, self.file = folder / "out", folder / "cache", folder / "run.yaml"
        values = {
            "output_dir": str(self.output),
            "model": {"path": str(model)},
            "data": {"resolution": 32, "bucket_step": 8, "sources": [{"path": str(photos)}]},
            "cache": {"path": str(self.cache)},
            "lora": {"rank": 8, "alpha": 2},
            "train": {"steps": 6, "batch_size": 2, "global_batch_size": 8, "log_every": 1},
            "optimizer": {"lr": 1e-3, "schedule": "cosine", "warmup_steps": 2},
            "checkpoint": {"every": 2, "keep": 10},
        }
        self.file.write_text(yaml.safe_dump(values))

    def config(self, *overrides):
        return trainer.load_config(self.file, overrides)

    def preprocess(self, *overrides):
        return trainer.preprocess(self.config(*overrides))

    def encodes(self, *overrides):
        result = self.preprocess(*overrides)
        return result.images_encoded, result.captions_encoded

    def train(self, *overrides, into=None, preprocess=True):
        """Runs in this process, and returns the output folder."""
        output = self.folder / into if into else self.output
        trainer.train(self.config(f"output_dir={output}", *overrides), preprocess=preprocess)
        return output

    def manifest(self, *overrides):
        config = self.config(*overrides)
        return newest_manifest(Cache.of(config), config.cache.name)

    def samples(self, *overrides):
        """Each sample's caption and tensors, by its file's name."""
        manifest = self.manifest(*overrides)
        texts = manifest.table("texts").to_pylist()
        samples = CacheReader(manifest).read(list(range(len(texts))))
        return {t["source"].rpartition("/")[2]: (t["captions"][0], s) for t, s in zip(texts, samples, strict=True)}

    def own_model(self, name="model"):
        """A copy of the model to tamper with, and the override that selects it."""
        copy = shutil.copytree(self.model, self.folder / name)
        return copy, f"model.path={copy}"


def sets(*overrides):
    return [word for override in overrides for word in ("--set", override)]


def metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def saved(output, step, group="weights"):
    files = sorted((output / f"checkpoints/step-{step}").glob(f"{group}-*.safetensors"))
    assert files
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def distance(first, second):
    assert first.keys() == second.keys()
    return torch.cat([(first[name] - second[name]).flatten() for name in first]).norm().item()


def assert_identical_runs(first, second, step):
    for group in ("weights", "optimizer"):
        torch.testing.assert_close(saved(first, step, group), saved(second, step, group), rtol=0, atol=0)
    logged = [[(m["step"], m["loss"], m["lr"], m["grad_norm"]) for m in metrics(run)] for run in (first, second)]
    assert logged[0] == logged[1]


def edit_weights(folder, change):
    (file,) = folder.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    file.unlink()
    save_file(tensors, file, metadata={"format": "pt"})


def flip_byte(file, position=-5):
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)
