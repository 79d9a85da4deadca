"""The model card: README.md beside the export."""

import re
from pathlib import PurePath

from huggingface_hub import ModelCardData

from trainer.base.digests import digest_bytes
from trainer.checkpoint.snapshots import public_name
from trainer.config import Config
from trainer.export.lora import lora_file_names
from trainer.export.metadata import base_model_of, title_of, trigger_words_of
from trainer.export.single_file import SINGLE_FILE, packed_encoders
from trainer.families import Family
from trainer.families.loading.controlnet import ControlledComponents
from trainer.families.loading.repository import is_single_file
from trainer.families.lora import Adapter
from trainer.methods.lora.files import COMFY_FILE, DIFFUSERS_FILE
from trainer.model.trained import Trained
from trainer.storage import LocalLocation, local_path, without_secrets

CARD = "README.md"
_KINDS = {"lora": "LoRA", "dora": "DoRA", "lokr": "LoKr", "loha": "LoHa"}
_KINDS |= {"full": "full fine-tune", "controlnet": "ControlNet"}


def model_card(config: Config, family: Family, trained: Trained, samples: int, best_step: int) -> bytes:
    """The text of the model card. It gets shared, so it has no path and no caption."""
    assert trained.config and trained.step
    # The checkpoint says how it was trained, and this config only what else is in the folder and where it goes.
    export = trained.config.export.model_copy(update=config.export.model_dump(include={"single_file", "push_to"}))
    config, step = trained.config.model_copy(update={"export": export}), trained.step
    is_lora, base = config.method == "lora", base_model_of(config)
    kind = config.trained_kind
    is_on_hub = not LocalLocation(local_path(config.model.path)).exists() and not is_single_file(base)
    header = ModelCardData(
        base_model=base if is_on_hub else None,
        library_name="diffusers",
        pipeline_tag=_task(config, family),
        tags=["steadytune", family.name, *dict.fromkeys([config.method, kind] if kind != "full" else [])],
        instance_prompt=", ".join(trigger_words_of(config)) or None,
    )
    data, train, optimizer, lora = config.data, config.train, config.optimizer, config.lora
    replaced = {"vae": config.model.vae, **config.model.text_encoders}
    noun = "clips" if family.clips else "images"
    facts = {
        "Samples": f"{samples:,}, at {config.data.resolution} px",
        "Clips": data.frames and f"{', '.join(map(str, data.frames))} frames, at {data.fps:g} a second",
        "Expert": config.model.expert and f"{config.model.expert} noise",
        "Steps": f"{step:,}, of {train.global_batch_size} {noun} each, in {train.precision}",
        "Best in validation": best_step not in (0, step) and f"Step {best_step:,}, which is in `step-{best_step}/`",
        "Optimizer": f"{optimizer.name} at {optimizer.lr:g}, {optimizer.schedule}",
        "Rank, alpha": is_lora and _ranks_and_alphas(config, trained),
        "Adapter dropout": lora.dropout,
        "References": (side := config.model.reference_resolution) and f"scaled to about {side} x {side} px",
        "Clip skip": config.model.clip_skip > 1 and config.model.clip_skip,
        "Text encoders": family.text and ("trained" if lora.text_encoder else "frozen"),
        "Replaced": ", ".join(
            f"`{name}` by {_as_text(PurePath(without_secrets(path)).name)}" for name, path in replaced.items() if path
        ),
    }
    comfy_folder = "checkpoints" if packed_encoders(family) else "diffusion_models"
    parts = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_as_text(title_of(config))}",
        f"A {_KINDS[kind]} of {_as_text(base)}, trained with SteadyTune. The base model's licence applies.",
        *(f"Put **{_as_text(words)}** in the prompt." for words in trigger_words_of(config)),
        f"```python\n{_usage(config, family, base)}\n```",
        *[f"ComfyUI takes `{COMFY_FILE}`."] * (is_lora and COMFY_FILE in lora_file_names(family)),
        *[f"ComfyUI takes `{SINGLE_FILE}`, in `models/{comfy_folder}`."] * config.export.single_file,
        *[f"The model is distilled: sample it in {family.distilled}."] * bool(family.distilled),
        "| Training | |\n|---|---|" + "".join(f"\n| {name} | {value} |" for name, value in facts.items() if value),
    ]
    text = "\n\n".join(parts).encode(errors="replace") + b"\n"
    return text + _checksum_line(text)


def card_step(readme: bytes) -> int | None:
    """The step that a model card describes, even if it has been edited. None for any other README."""
    found = re.search(rb"trained with SteadyTune.*\| Steps \| (\d[\d,]{0,20}), of ", readme, re.DOTALL)
    return int(found[1].replace(b",", b"")) if found else None


def is_unedited(readme: bytes, new_card: bytes) -> bool:
    """Whether a README is a model card just as it was written, so that `new_card` can take its place.

    A card without a checksum counts only if it says the same as the new one.
    """
    text, _, _ = readme.rpartition(b"\n<!--")
    return readme == text + _checksum_line(text) or new_card == readme + _checksum_line(readme)


def _checksum_line(text: bytes) -> bytes:
    return f"\n<!-- SteadyTune tells by this checksum whether the card was edited: {digest_bytes(text)} -->\n".encode()


def _ranks_and_alphas(config: Config, trained: Trained) -> str:
    lora = config.lora
    ranks = sorted({own.rank if isinstance(own, Adapter) else lora.rank for own in trained.lora.values()})
    if lora.rank_stabilised:
        return "; ".join(f"{rank}, {lora.scale * rank**0.5:g} (rank-stabilised)" for rank in ranks)
    return "; ".join(f"{rank}, {lora.scale * rank:g}" for rank in ranks)


def _task(config: Config, family: Family) -> str:
    if family.clips:
        return "image-to-video" if family.prompt_reference else "text-to-video"
    edits = any(source.references for source in config.data.sources) or (
        family.reference and family.reference.counts[0]
    )
    if edits and config.method != "controlnet":
        return "image-to-image"
    return "text-to-image" if family.text else "unconditional-image-generation"


def _usage(config: Config, family: Family, base: str) -> str:
    imports, pipeline = [family.components.pipeline_class], f"pipeline = {family.components.pipeline_class}"
    load = "from_single_file" if is_single_file(base) else "from_pretrained"
    if config.method == "full":
        lines = [f'{pipeline}.from_pretrained("pipeline")  # in this folder']
    elif isinstance(family.components, ControlledComponents):
        controlled, network = imports = [family.components.kind.pipeline_class, family.components.kind.model_class]
        lines = [
            f'controlnet = {network}.from_pretrained("controlnet")  # in this folder',
            f"pipeline = {controlled}.{load}({base!r}, controlnet=controlnet)",
        ]
    else:
        source = f'"{config.export.push_to or "."}", weight_name="{DIFFUSERS_FILE}"'
        lines = [f"{pipeline}.{load}({base!r})"]
        if is_single_file(base) and family.denoiser == "transformer":  # its file need not hold the other components
            imports.append(denoiser := family.files.index["transformer"][1])
            rest, slot = public_name(family.files.pipeline_path), family.files.stored_name(family.denoiser)
            lines = [
                f'transformer = {denoiser}.from_single_file({base!r}, config={rest!r}, subfolder="{slot}")',
                f"{pipeline}.from_pretrained({rest!r}, {slot}=transformer)",
            ]
        lines += family.lora.usage(source, is_lokr=config.lora.kind == "lokr")
        own, wanted = family.files.config("scheduler"), family.components.scheduler_config
        if changes := [f"{key}={value!r}" for key, value in wanted.items() if key[0] != "_" and own.get(key) != value]:
            imports.append(name := wanted["_class_name"])
            lines.append(f"pipeline.scheduler = {name}.from_config(pipeline.scheduler.config, {', '.join(changes)})")
    if family.files.is_modular:
        lines.insert(1, "pipeline.load_components()")
    modules = {name: getattr(family.files.own_classes.get(name), "__module__", "diffusers") for name in imports}
    by_module = {module: [name for name in imports if modules[name] == module] for module in modules.values()}
    return "\n".join([*(f"from {module} import {', '.join(own)}" for module, own in by_module.items()), "", *lines])


def _as_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>#|&~!$]", r"\\\g<0>", " ".join(text.split()))
