"""Run published pipelines' configs and tokenizers, with narrow random weights: preprocess, train, sample, export.

    python -m tools.real_configs PIPELINE...

Each PIPELINE is a diffusers folder, which needs no weights. Only widths and some depths are changed.
"""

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

_WIDTH = 32
_CLIP = {"hidden_size": _WIDTH, "projection_dim": _WIDTH, "intermediate_size": 32, "num_attention_heads": 2}
_LANGUAGE = {"hidden_size": _WIDTH, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_JOINT = {"num_layers": 2, "num_attention_heads": 1, "joint_attention_dim": _WIDTH}
_NARROW: dict[str, dict[str, Any]] = {  # by model_type or class. Language models keep their depths, which are read
    "clip_text_model": _CLIP,
    "t5": {"d_model": 2 * _WIDTH, "d_ff": 32, "num_heads": 1, "num_layers": 2},
    "qwen3": _LANGUAGE,
    "mistral": _LANGUAGE,
    "pixtral": {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1},
    "qwen2_5_vl": _LANGUAGE | {"num_heads": 1, "depth": 1, "out_hidden_size": _WIDTH},
    "qwen2_5_vl_text": _LANGUAGE | {"rope_scaling": {"rope_type": "default", "mrope_section": [2, 3, 3]}},
    "UNet2DModel": {"block_out_channels": [64] * 4},
    "AutoencoderKL": {"block_out_channels": [32] * 4},
    "AutoencoderKLFlux2": {"block_out_channels": [32] * 4},
    "AutoencoderKLQwenImage": {"base_dim": 8},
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
    config = {key: narrowed(value) if key.endswith("_config") and value else value for key, value in config.items()}
    if config.get("_class_name") != "UNet2DConditionModel":
        changes = _NARROW.get(config.get("model_type") or config.get("_class_name", ""), {})
        return config | {key: value for key, value in changes.items() if key in config}
    config |= {"block_out_channels": [64] * len(config["block_out_channels"]), "attention_head_dim": 2}
    if not (time_width := config.get("addition_time_embed_dim")):
        return config | {"cross_attention_dim": _WIDTH}
    added = {"projection_class_embeddings_input_dim": _WIDTH + 6 * time_width}
    return config | added | {"cross_attention_dim": 2 * _WIDTH, "transformer_layers_per_block": 1}


def build_model(pipeline: Path, folder: Path) -> None:
    shutil.copytree(pipeline, folder, ignore=shutil.ignore_patterns("*.safetensors*"), copy_function=shutil.copyfile)
    for name, entry in json.loads((folder / "model_index.json").read_text()).items():
        if name.startswith(("unet", "transformer", "vae", "text_encoder")):
            own = folder / name if (folder / name).exists() else folder  # diffusers' first layout is flat
            file = own / "config.json"
            config = narrowed(json.loads(file.read_text()))
            if entry[0] == "diffusers":
                model = getattr(diffusers, entry[1]).from_config(config)
            else:
                kind = getattr(transformers, entry[1])
                model = kind(kind.config_class.from_dict(json.loads(json.dumps(config))))
            model.save_pretrained(own)
            file.write_text(json.dumps(config))  # as published, without what saving adds


def run(pipeline: Path, folder: Path) -> str:
    torch.manual_seed(0)
    build_model(pipeline, folder / "model")
    (photos := folder / "photos").mkdir()
    for number, caption in enumerate(_CAPTIONS):
        pixels = np.random.default_rng(number).integers(256, size=(64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(photos / f"{number}.png")
        (photos / f"{number}.txt").write_text(caption, encoding="utf-8")
    values = {
        "output_dir": str(folder / "out"),
        "model": {"path": str(folder / "model")},
        "cache": {"path": str(folder / "cache")},
        "data": {"resolution": 64, "sources": [{"path": str(photos)}]},
        "train": {"steps": 2, "batch_size": 3},
        "sample": {"steps": 2},
        "export": {"merged": True},
    }
    (file := folder / "run.yaml").write_text(json.dumps(values))
    config = trainer.load_config(file)
    prompts = _CAPTIONS[:1] if (pipeline / "tokenizer").exists() else None
    result, sampled = trainer.train(config), trainer.sample(config, prompts)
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
