"""SimpleTuner's LoRA and LyCORIS keys."""

from pathlib import Path

from trainer.commands.importing.draft import Draft
from trainer.commands.importing.files import read_document
from trainer.commands.importing.keys import Key, Table
from trainer.commands.importing.layers import ATTENTION, CONTEXT_ATTENTION
from trainer.commands.importing.lycoris import put_lycoris, put_rank
from trainer.commands.importing.simpletuner.tables import LEFTOVERS, MODELS

_FLUX_TARGETS = {
    "all": [*ATTENTION, *CONTEXT_ATTENTION],
    "context": CONTEXT_ATTENTION,
    "context+ffs": [*CONTEXT_ATTENTION, "ff_context.net.0.proj", "ff_context.net.2"],
    "all+ffs": [*ATTENTION, *CONTEXT_ATTENTION, "net.0.proj", "net.2", "proj_mlp", "proj_out"],
}


def method_key(args: Table) -> Key:
    # SimpleTuner's default is `full`, but a file with a rank and no type almost surely means a LoRA.
    return args.get("model_type", str, "lora" if args.has("lora_rank") or args.has("lora_type") else "full")


def put_adapters(draft: Draft, args: Table, family: str) -> None:
    if draft.get("method") != "controlnet":
        draft.copy("method", method_key(args))
    if draft.get("method") in ("full", "controlnet"):
        args.ignore("lora_type", "lora_rank", "lora_alpha", "lora_dropout", "lycoris_config", "flux_lora_target")
        return
    kind = args.get("lora_type", str, "standard")
    if kind.value.lower() == "lycoris":
        file = draft.follow(args.get("lycoris_config", Path, "config/lycoris_config.json"))
        assert file
        options = draft.table(file, "lycoris_config.", read_document(file)[0], LEFTOVERS)
        put_lycoris(draft, options, options.get("linear_dim", int, 4), options.get("linear_alpha", float, 1))
        draft.put("lora.kind", draft.get("lora.kind"), kind)
        args.ignore("lora_rank", "lora_alpha", "lora_dropout", "flux_lora_target")
    else:
        dora = args.get("use_dora", bool)
        draft.put("lora.kind", "dora" if dora.value else "lora", kind, dora)
        put_rank(draft, args.get("lora_rank", int, 16), args.get("lora_alpha", float))
        dropout = args.get("lora_dropout", float, 0.1)
        draft.put("lora.dropout", dropout.value or None, dropout)
        _put_targets(draft, args, family)
        args.ignore("lycoris_config")
    draft.copy("lora.init_from", args.get("init_lora", Path))
    if (text := args.get("train_text_encoder", bool)).value:
        if family in ("sdxl", "sd1x", "sd2x", "legacy"):
            draft.copy("lora.text_encoder", text)
        else:
            text.lose("text encoders are adapted only for SD and SDXL here")


def _put_targets(draft: Draft, args: Table, family: str) -> None:
    """SimpleTuner adapts attention alone, which is less than our defaults do."""
    if isinstance((own := args.get("peft_lora_target_modules")).value, list) and draft.copy("lora.targets", own):
        args.ignore("flux_lora_target")
    elif family == "flux":
        preset = args.get("flux_lora_target", str, "all")
        if not draft.put("lora.targets", _FLUX_TARGETS.get(preset.value), preset):
            preset.lose("no such preset here; see lora.targets")
    elif family in MODELS:
        draft.put("lora.targets", [*ATTENTION, *["to_qkv_mlp_proj"] * (family == "flux2")])
        args.ignore("flux_lora_target")
