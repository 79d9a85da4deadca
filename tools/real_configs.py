"""Run published pipelines' configs and tokenizers, with narrow random weights: preprocess, train, sample, export.

    python -m tools.real_configs PIPELINE...

Each PIPELINE is a diffusers folder, which needs no weights. Only widths and some depths are changed.
"""

import copy
import json
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
import transformers
from PIL import Image

import trainer
from trainer.config import Config, with_values
from trainer.data.videos import encode_mp4
from trainer.families import open_family

_WIDTH = 32
_FRAMES = 5
_FPS = 16
_CLIP = {"hidden_size": _WIDTH, "projection_dim": _WIDTH, "intermediate_size": 32, "num_attention_heads": 2}
_LANGUAGE = {"hidden_size": _WIDTH, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_JOINT = {"num_layers": 2, "num_attention_heads": 1, "joint_attention_dim": _WIDTH}
_NARROW: dict[str, dict[str, Any]] = {  # by model_type or class. Language models keep their depths, which are read
    "clip_text_model": _CLIP,
    "t5": {"d_model": 2 * _WIDTH, "d_ff": 32, "num_heads": 1, "num_layers": 2},
    "umt5": {"d_model": _WIDTH, "d_ff": 32, "num_heads": 1, "num_layers": 2},
    "clip_vision_model": _CLIP | {"num_hidden_layers": 2},
    "qwen3": _LANGUAGE,
    "qwen3_vl": {"hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "out_hidden_size": _WIDTH},
    "qwen3_vl_text": _LANGUAGE,
    "mistral": _LANGUAGE,
    "pixtral": {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1},
    "qwen2_5_vl": _LANGUAGE | {"num_heads": 1, "depth": 1, "out_hidden_size": _WIDTH},
    "qwen2_5_vl_text": _LANGUAGE | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "UNet2DModel": {"block_out_channels": [64] * 4},
    "AutoencoderKL": {"block_out_channels": [32] * 4},
    "AutoencoderKLFlux2": {"block_out_channels": [32] * 4},
    "AutoencoderKLQwenImage": {"base_dim": 8},
    "AutoencoderKLWan": {"base_dim": 8},
    "ChromaTransformer2DModel": _JOINT
    | {"joint_attention_dim": 2 * _WIDTH, "num_single_layers": 2, "approximator_hidden_dim": 32},
    "Krea2Transformer2DModel": {"num_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    | {"intermediate_size": 32, "text_hidden_dim": _WIDTH, "text_intermediate_size": 32}
    | {"text_num_attention_heads": 1, "text_num_key_value_heads": 1},
    "WanTransformer3DModel": {"num_layers": 2, "num_attention_heads": 1, "ffn_dim": 32, "text_dim": _WIDTH}
    | {"image_dim": _WIDTH, "added_kv_proj_dim": 128},
    "SD3Transformer2DModel": _JOINT
    | {"joint_attention_dim": 2 * _WIDTH, "pooled_projection_dim": 2 * _WIDTH, "caption_projection_dim": 64},
    "FluxTransformer2DModel": _JOINT
    | {"joint_attention_dim": 2 * _WIDTH, "pooled_projection_dim": _WIDTH, "num_single_layers": 2},
    "Flux2Transformer2DModel": _JOINT | {"joint_attention_dim": 3 * _WIDTH, "num_single_layers": 2},
    "QwenImageTransformer2DModel": _JOINT,
    "ZImageTransformer2DModel": {"dim": 128, "n_heads": 1, "n_kv_heads": 1, "n_layers": 2, "cap_feat_dim": _WIDTH},
}
_CAPTIONS = ["a photo of a dog", "une théière bleue, 猫 🐈", "a very long caption, " * 150]


def narrowed(config: dict[str, Any]) -> dict[str, Any]:
    """A component's config, and those nested in it, with the small widths of `_NARROW`."""
    config = {key: narrowed(value) if key.endswith("_config") and value else value for key, value in config.items()}
    if config.get("_class_name") != "UNet2DConditionModel":
        changes = _NARROW.get(config.get("model_type") or config.get("_class_name", ""), {})
        return config | {key: value for key, value in changes.items() if config.get(key) is not None}
    config |= {"block_out_channels": [64] * len(config["block_out_channels"]), "attention_head_dim": 2}
    if not (time_width := config.get("addition_time_embed_dim")):
        return config | {"cross_attention_dim": _WIDTH}
    added = {"projection_class_embeddings_input_dim": _WIDTH + 6 * time_width}
    return config | added | {"cross_attention_dim": 2 * _WIDTH, "transformer_layers_per_block": 1}


def build_model(pipeline: Path, folder: Path) -> None:
    shutil.copytree(pipeline, folder, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    for name, entry in json.loads((folder / "model_index.json").read_text()).items():
        is_component = isinstance(entry, list) and entry[0] in ("diffusers", "transformers")  # others are settings
        if is_component and name.startswith(("unet", "transformer", "vae", "text_encoder", "image_encoder")):
            subfolder = folder / name if (folder / name).exists() else folder  # diffusers' first layout is flat
            file = subfolder / "config.json"
            config = narrowed(json.loads(file.read_text()))
            if entry[0] == "diffusers":
                model = getattr(diffusers, entry[1]).from_config(config)
            else:
                model_class = getattr(transformers, entry[1])
                model = model_class(model_class.config_class.from_dict(copy.deepcopy(config)))
            model.save_pretrained(subfolder)
            file.write_text(json.dumps(config))  # as published, without what saving adds


def write_data(folder: Path, *, as_clips: bool) -> None:
    folder.mkdir()
    for number, caption in enumerate(_CAPTIONS):
        pixels = np.random.default_rng(number).integers(256, size=(_FRAMES, 64, 64, 3), dtype=np.uint8)
        frames = list(map(Image.fromarray, pixels))
        if as_clips:
            (folder / f"{number}.mp4").write_bytes(encode_mp4(frames, _FPS))
        else:
            frames[0].save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(caption, encoding="utf-8")


def fitted_to_family(config: Config, folder: Path) -> Config:
    """Write the kind of data that the family trains on, and add the settings that it needs."""
    family = open_family(config)
    write_data(folder / "data", as_clips=family.clips is not None)
    write_data(folder / "references", as_clips=False)
    settings: dict[str, Any] = {}
    if family.clips:
        settings |= {"data.frames": [_FRAMES], "data.fps": _FPS}
    if family.reference and 0 not in family.reference.counts:
        settings["data.sources"] = [{"path": str(folder / "data"), "references": [str(folder / "references")]}]
        settings["model.reference_resolution"] = 64
    if family.prompt_reference and 0 not in family.prompt_reference.counts:
        settings["sample.references"] = [str(folder / "references/0.png")]
    return with_values(config, settings, "the tool")


def run(pipeline: Path, folder: Path) -> str:
    torch.manual_seed(0)
    build_model(pipeline, folder / "model")
    values = {
        "output_dir": str(folder / "out"),
        "model": {"path": str(folder / "model")},
        "cache": {"path": str(folder / "cache")},
        "data": {"resolution": 64, "sources": [{"path": str(folder / "data")}]},
        "train": {"steps": 2, "batch_size": 3},
        "sample": {"steps": 2},
        "export": {"merged": True},
    }
    file = folder / "run.yaml"
    file.write_text(json.dumps(values))
    config = fitted_to_family(trainer.load_config(file), folder)
    prompts = _CAPTIONS[:1] if (pipeline / "tokenizer").exists() else None
    result = trainer.train(config)
    sampled = trainer.sample(config, prompts)
    exports = ", ".join(Path(path).name for path in result.exports)
    return f"{result.step} steps, {len(sampled.images)} sample, {exports}"


def main() -> None:
    for pipeline in map(Path, sys.argv[1:]):
        with tempfile.TemporaryDirectory() as folder:
            try:
                print(f"{pipeline.name}: {run(pipeline, Path(folder))}", flush=True)
            except trainer.UsageError as error:
                print(f"{pipeline.name}: refused. {error}", flush=True)


if __name__ == "__main__":
    main()
