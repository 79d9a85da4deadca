import json
from pathlib import Path

import pytest

from tests.imports import ODD_VALUES, check_fates, images, key_mixes, onetrainer
from trainer import UsageError
from trainer.commands.importing import describe


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


FLUX = {"model_type": "FLUX_DEV_1"}
TRAINED = {"text_encoder": {}, "text_encoder_2": {}}


@pytest.mark.parametrize(
    ("changes", "expected", "lost"),
    [
        ({}, {"lora.alpha": 1, "lora.targets": ["*"], "optimizer.lr": 3e-6, "optimizer.warmup_steps": 200}, ""),
        ({}, {"train.epochs": 100, "train.batch_size": 1, "train.precision": "fp16", "data.resolution": 512}, ""),
        ({}, {"checkpoint.every_minutes": 30, "data.sources.0.several_captions": True}, ""),
        (FLUX, {"timesteps.distribution": "uniform", "timesteps.shift": 1, "model.max_tokens": 77}, ""),
        (
            FLUX | {"timestep_distribution": "LOGIT_NORMAL", "noising_weight": 0.5, "dynamic_timestep_shifting": True},
            {"timesteps.logit_std": 1.5, "timesteps.shift": None},
            "",
        ),
        (
            FLUX | {"transformer": {"model_name": "f.safetensors", "weight_dtype": "NFLOAT_4", "learning_rate": 0.001}},
            {"model.path": "f.safetensors", "model.base": "me/model", "train.quantise": "nf4", "optimizer.lr": 0.001},
            "",
        ),
        (
            FLUX
            | {"prior.weight_dtype": "NONE", "weight_dtype": "FLOAT_8", "lora_layers": "attn, ff"}
            | {"gradient_checkpointing": "CPU_OFFLOADED", "layer_offload_fraction": 0.5},
            {"train.quantise": "fp8", "train.offload_blocks": 0.5, "lora.targets": ["*attn*", "*ff*"]},
            "",
        ),
        ({"layer_filter_preset": "attn-mlp"}, {"lora.targets": ["attentions.*"]}, ""),
        ({"layer_filter": "^a", "layer_filter_regex": True}, {"lora.targets": None}, "layer_filter layer_filter_regex"),
        (TRAINED | {"epochs": 30, "unet.learning_rate": 0.001}, {"optimizer.text_encoder_lr": 3e-6}, ""),
        (
            TRAINED | {"text_encoder_2.train": False},
            {"lora.text_encoder": True},
            "text_encoder.stop_training_after* text_encoder_2.train",
        ),
        (FLUX | TRAINED, {"lora.text_encoder": False}, "text_encoder.train* text_encoder_2.train*"),
        ({"model_type": "STABLE_DIFFUSION_15", "text_encoder_layer_skip": 1}, {"model.clip_skip": 2}, ""),
        ({"lora_decompose": True}, {"lora.kind": "dora"}, "lora_decompose_output_axis*"),
        ({"peft_type": "LOKR", "lokr_dim": 8, "lora_rank": 2}, {"lora.kind": "lokr", "lora.rank": 8}, ""),
        (
            {"training_method": "FINE_TUNE", "unet.weight_dtype": "BFLOAT_16", "train_dtype": "BFLOAT_16"},
            {"method": "full", "train.stochastic_rounding": True},
            "",
        ),
        (
            {"batch_size": 2, "gradient_accumulation_steps": 8, "learning_rate": 0.001, "learning_rate_scaler": "BOTH"},
            {"train.global_batch_size": 16, "optimizer.lr": 0.004, "optimizer.warmup_steps": 25},
            "",
        ),
        (
            {"optimizer": {"optimizer": "ADAMW_8BIT", "beta2": 0.99, "eps": None, "factored": True}},
            {"optimizer.name": "adamw8bit", "optimizer.betas": [0.9, 0.99]},
            "",
        ),
        ({"optimizer.amsgrad": True, "clip_grad_norm": None}, {"train.max_grad_norm": 0}, "optimizer.amsgrad"),
        ({"ema": "CPU", "ema_decay": 0.81, "ema_update_step_interval": 2}, {"ema.decay": 0.9, "ema.on_cpu": True}, ""),
        ({"loss_weight_fn": "MIN_SNR_GAMMA"}, {"loss.min_snr_gamma": 5}, ""),
        ({"mse_strength": 0, "huber_strength": 1}, {"loss.kind": "huber", "loss.huber_delta": 1}, ""),
        ({"rescale_noise_scheduler_to_zero_terminal_snr": True}, {"model.prediction_type": "v_prediction"}, ""),
        ({"resolution": "512, 768"}, {"data.extra_resolutions": [512], "train.epochs": 50}, ""),
        ({"workspace_dir": "w", "output_model_destination": "m\\a.safetensors"}, {"output_dir": "w/a"}, ""),
        ({"save_every": 90, "save_every_unit": "STEP", "gradient_accumulation_steps": 2}, {"export.every": 45}, ""),
        ({"backup_after": 2, "backup_after_unit": " hour"}, {"checkpoint.every_minutes": 120}, ""),
        ({"concepts.0.balancing": 0.5}, {"data.sources.0.repeats": 1}, "concepts.0.balancing"),
        ({"masked_training": True, "unmasked_probability": 0}, {"data.sources.0.mask": "img"}, "unmasked_weight*"),
        ({"concepts.0.image_variations": 3}, {"data.crops": 3}, ""),
        ({"concepts.0.text.enable_tag_shuffling": True}, {"captions.shuffle_tags": True, "captions.keep_tags": 1}, ""),
        ({"concepts.0.text.tag_dropout_probability": 0.5}, {"captions.tag_dropout": 0}, ""),
        ({"concepts": None}, {"data.sources.0.path": "FILL_IN"}, "concept_file_name*"),
    ],
)
def test_it_keeps_its_meaning(changes, expected, lost):
    outcome = onetrainer(changes)
    outcome.has(expected)
    outcome.loses(lost)


def test_a_concept_without_masks_gets_no_mask():
    images("dog", 2)
    images("cat", 2)
    Path("dog/0-masklabel.png").touch()
    outcome = onetrainer({"masked_training": True, "concepts": [{"path": "dog"}, {"path": "cat"}]})
    outcome.has({"data.sources.0.mask": "dog", "data.sources.1.mask": None})


def test_concepts_and_samples_are_read_from_their_files():
    images("dog", 4)
    images("cat", 5)
    Path("dog/0-masklabel.png").touch()
    Path("cat.txt").write_text("a cat\n")
    concepts = [
        {"path": "dog", "balancing": 12, "balancing_strategy": "SAMPLES", "loss_weight": 2},
        {"path": "old", "enabled": False},
        {"path": "val", "type": "VALIDATION"},
        {"path": "cat", "text": {"prompt_source": "concept", "prompt_path": "cat.txt"}},
    ]
    samples = [{"prompt": "off", "enabled": False}, {"prompt": "a dog", "cfg_scale": 4, "width": 640}]
    Path("c.json").write_text(json.dumps(concepts))
    Path("training_samples").mkdir()
    Path("training_samples/samples.json").write_text(json.dumps(samples))
    files = {"concepts": None, "samples": None, "concept_file_name": "D:\\OneTrainer\\c.json"}
    outcome = onetrainer(files | {"sample_after": 2, "sample_after_unit": "EPOCH", "learning_rate_warmup_steps": 0.1})
    sources = [(s.path, s.repeats, s.weight, s.caption) for s in outcome.config.data.sources]
    assert sources == [("dog", 3, 2, None), ("cat", 1, 1, "a cat")]
    outcome.has({"sample.prompts": ["a dog"], "sample.guidance": 4, "sample.every": 34, "optimizer.warmup_steps": 170})
    outcome.loses("concepts.2.path concepts.2.type")


def test_an_unknown_choice_is_not_guessed():
    with pytest.raises(UsageError, match="backup_after_unit should be one of EPOCH, STEP"):
        onetrainer({"backup_after_unit": "EPOCHS"})


def test_secrets_stay_out_and_only_the_file_names_every_needless_key():
    outcome = onetrainer({"secrets.huggingface_token": "HUSH", "optimizer": {f"option_{n}": 1 for n in range(30)}})
    assert "HUSH" not in outcome.out.read_text()
    assert "option_29" in outcome.out.read_text()
    assert "option_29" not in "".join(describe(outcome.result))


NUMBERS = """epochs batch_size gradient_accumulation_steps learning_rate learning_rate_warmup_steps ema_decay lora_rank
    noising_weight max_noising_strength backup_after save_every clip_grad_norm huber_strength optimizer.beta1
    text_encoder.learning_rate concepts.0.balancing concepts.0.image_variations concepts.0.other"""
WORDS = "learning_rate_scaler peft_type layer_filter timestep_distribution optimizer.optimizer unet.weight_dtype"
PLAUSIBLE = {
    NUMBERS: [0, 1, 2, -1, 512],
    WORDS: ["x", "LOKR", "PRODIGY", "BOTH", "LOGIT_NORMAL"],
    "masked_training gradient_checkpointing text_encoder.train": [True, False],
    "concepts.0.enabled": [True, False],
    "backup_after_unit save_every_unit": ["EPOCH", "STEP", "HOUR"],
    "concepts.0.balancing_strategy": ["REPEATS", "SAMPLES"],
    "resolution": [512, "512,768"],
    "ema": ["OFF", "CPU"],
}


def test_every_key_has_one_fate_or_is_named_in_the_refusal():
    check_fates(onetrainer, key_mixes(PLAUSIBLE, [*ODD_VALUES, {}]))
