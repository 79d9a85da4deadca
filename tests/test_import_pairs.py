"""Importing the jobs that train on pairs of images: editing models and ControlNets."""

import json
from pathlib import Path

import pytest

from tests.imports import LOCAL, TUNER, Imported, kohya, toolkit, tuner
from trainer import UsageError


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


KONTEXT = {"model.arch": "flux_kontext", "model.name_or_path": "black-forest-labs/FLUX.1-Kontext-dev"}
PLUS = {"model.arch": "qwen_image_edit_plus:2511", "model.name_or_path": "Qwen/Qwen-Image-Edit-2511"}
KLEIN = {"model.arch": "flux2_klein_4b"}
ADAPTER = {
    "model.arch": "sdxl",
    "network": None,
    "train.train_unet": False,
    "adapter": {"type": "control_net", "train": True, "name_or_path": "me/edges"},
}
CONTROL = {"pretrained_model_name_or_path": "m", "train_data_dir": "img", "conditioning_data_dir": "edges"}
FULL = TUNER | {"model_type": "full", "controlnet": True}
EDIT = TUNER | {"model_family": "qwen_image", "model_flavour": "edit-v3"}
COMBINED = {"conditioning_multidataset_sampling": "combined"}


def backends(*names, kind="reference_strict"):
    shared = {"type": "local", "resolution": 512, "dataset_type": "conditioning", "conditioning_type": kind}
    return [LOCAL | {"conditioning_data": names}, *(shared | {"id": n, "instance_data_dir": n} for n in names)]


def references(outcome):
    return [source.references for source in outcome.config.data.sources]


def prompts(outcome):
    return [(pair.prompt, pair.references) for pair in outcome.config.sample.every_prompt]


def notes(outcome):
    return " ".join(outcome.result.notes)


@pytest.mark.parametrize(
    ("changes", "expected", "size"),
    [
        (KONTEXT | {"datasets.0.control_path": "a"}, ["a"], "its target's size"),
        (PLUS | {"datasets.0.control_path": ["x\\a", "b"]}, ["x/a", "b"], "to a megapixel"),
        (KLEIN | {"datasets.0.control_path": "a", "datasets.0.control_path_2": "b"}, ["b"], "at most a megapixel"),
    ],
)
def test_ai_toolkits_control_paths_become_references(changes, expected, size):
    outcome = toolkit(changes)
    assert (references(outcome), outcome.result.fill_in) == ([expected], [])
    assert size in notes(outcome)
    outcome.loses("")


def test_a_listed_control_path_loses_its_credentials():
    outcome = toolkit(PLUS | {"datasets.0.control_path": ["s3://me:hunter2@bucket/a"]})
    assert "hunter2" not in outcome.out.read_text()


@pytest.mark.parametrize(("convert", "values"), [(toolkit, KONTEXT), (tuner, EDIT)])
def test_missing_references_are_left_to_fill_in(convert, values):
    outcome = convert(values)
    assert (references(outcome), outcome.result.fill_in) == ([["FILL_IN"]], ["data.sources.0.references.0"])


@pytest.mark.parametrize(
    ("model", "expected", "lost"),
    [
        (KONTEXT, [("a", ["1.png"]), ("b", ["2.png"])], "sample.samples.1.ctrl_img_2 sample.samples.2.prompt"),
        (PLUS, [("a", ["1.png"]), ("b", ["2.png", "3.png"])], "sample.samples.2.prompt"),
        (KLEIN, [("c", []), ("a", ["1.png"]), ("b", ["2.png", "3.png"])], ""),
    ],
)
def test_a_sample_has_the_references_that_its_model_takes(model, expected, lost):
    samples = ["a  --ctrl_img 1.png", {"prompt": "b", "ctrl_img_1": "2.png", "ctrl_img_2": "3.png"}, "c"]
    outcome = toolkit(model | {"sample.samples": samples})
    assert prompts(outcome) == expected
    outcome.loses(lost)


def test_ai_toolkits_controlnet():
    outcome = toolkit(ADAPTER | {"datasets.0.control_path": "edges"})
    outcome.has({"method": "controlnet", "controlnet.init_from": "me/edges", "export.every": None})
    assert references(outcome) == [["edges"]]


def test_kohyas_controlnet():
    Path("p.txt").write_text("a --cn 1.png --w 768\nb --w 512")
    outcome = kohya(CONTROL | {"sample_prompts": "p.txt", "save_every_n_steps": 9, "control_net_lr": 1e-3})
    outcome.has({"method": "controlnet", "checkpoint.every": 9, "export.every": None, "sample.width": 768})
    assert (references(outcome), prompts(outcome)) == ([["edges"]], [("a", ["1.png"])])
    outcome.loses("control_net_lr sample_prompts.1.prompt sample_prompts.1.width")


@pytest.mark.parametrize(
    ("changes", "expected", "fill_in"),
    [
        ({"ae": "ae", "full_bf16": True}, {"controlnet.layers": 2, "train.stochastic_rounding": True}, []),
        ({"controlnet_model_name_or_path": "me/c", "masked_loss": True}, {"controlnet.init_from": "me/c"}, []),
        ({"controlnet_model_name_or_path": "c.safetensors"}, {}, ["controlnet.init_from"]),
        ({"controlnet_model_name_or_path": "c.pth"}, {}, ["controlnet.init_from"]),
        ({"control_net_lr": 1e-4, "conditioning_data_dir": ""}, {}, ["data.sources.0.references.0"]),
    ],
)
def test_how_kohyas_controlnet_begins(changes, expected, fill_in):
    outcome = kohya(CONTROL | changes)
    outcome.has(expected | {"method": "controlnet"})
    assert outcome.result.fill_in == fill_in


def test_a_data_file_with_conditions_is_for_a_controlnet_and_says_so():
    Path("data.json").write_text(json.dumps(backends("edges", kind="controlnet")))
    subsets = [{"image_dir": "img", "conditioning_data_dir": "edges"}]
    for outcome in (Imported("data.json"), kohya({"datasets": [{"subsets": subsets}]})):
        assert (outcome.config.method, references(outcome)) == ("controlnet", [["edges"]])
        assert "a full ControlNet is trained" in notes(outcome)


def test_simpletuners_controlnet():
    outcome = tuner(FULL | {"validation_prompt": "a"}, backends("edges", kind="controlnet"))
    assert (outcome.config.method, references(outcome), prompts(outcome)) == ("controlnet", [["edges"]], [])
    assert "validation_prompt" in outcome.lost
    assert not any(key.startswith("backends.1") for key in outcome.lost)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (EDIT | COMBINED, [["x", "y"]]),
        (TUNER | {"model_flavour": "kontext"}, [["x"], ["y"]]),
        (TUNER | {"model_family": "flux2"} | COMBINED, [["x", "y"]]),
    ],
)
def test_simpletuners_references_are_combined_or_take_turns(values, expected):
    outcome = tuner(values, backends("x", "y"))
    assert references(outcome) == expected
    assert ("conditioning_multidataset_sampling (its default)" in outcome.lost) == (len(expected) > 1)
    assert "backends.1.resolution" in outcome.lost
    assert "model.reference_resolution" in notes(outcome)


@pytest.mark.parametrize(("name", "entry"), [("me/pairs", "before"), ("me/other", "FILL_IN")])
def test_a_column_is_a_reference_only_within_its_data_set(name, entry):
    images = {"id": "a", "type": "huggingface", "dataset_name": "me/pairs"}
    before = {"id": "b", "dataset_name": name, "conditioning_type": "reference_loose", "image_column": "before"}
    assert references(tuner(EDIT, [images | {"conditioning_data": "b"}, images | before])) == [[entry]]


@pytest.mark.parametrize(
    ("convert", "arguments", "job"),
    [
        (toolkit, [KONTEXT | {"datasets.0.control_path": ["a", "b"]}], "more references than"),
        (toolkit, [KONTEXT | {"model.arch": "flux"}], "editing model without references"),
        (toolkit, [KONTEXT | {"datasets.0.control_from_same_folder": True}], "drawing references at random"),
        (toolkit, [KONTEXT | {"datasets.0.controls": ["depth"]}], "generating references"),
        (toolkit, [ADAPTER | {"train.train_unet": True}], "trained alone"),
        (toolkit, [ADAPTER | {"adapter.type": "ip"}], "other than a full ControlNet"),
        (kohya, [CONTROL | {"network_dim": 64}], "other than a full ControlNet"),
        (kohya, [CONTROL | {"clip_g": "g"}], "ControlNet for a model other than"),
        (tuner, [FULL | {"model_family": "sd3"}], "ControlNet for a model other than"),
        (tuner, [FULL | {"model_flavour": "kontext"}], "ControlNet for a model other than"),
        (tuner, [TUNER | {"model_flavour": "kontext"} | COMBINED, backends("x", "y")], "more references than"),
        (tuner, [TUNER, backends("x")], "a model that does not edit"),
    ],
)
def test_a_job_on_pairs_that_we_cannot_do_is_refused(convert, arguments, job):
    with pytest.raises(UsageError, match=f"asks for [^,]*{job}"):
        convert(*arguments)
