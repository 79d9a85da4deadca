import json
import sys
from contextlib import suppress

import jsonschema
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.processes import ROOT, Job, steadytune
from tools import config_reference
from trainer import Config, UsageError, load_config
from trainer.config import dump_config
from trainer.config.parsing import parse_yaml

MINIMAL = "output_dir: out\nmodel:\n  path: base\ndata:\n  sources:\n    - path: photos\n"


@pytest.fixture
def load(tmp_path):
    def load(text=MINIMAL, *overrides):
        (tmp_path / "run.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "run.yaml", overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(load, encoding, newline):
    config = load((MINIMAL + "      caption: café\noptimizer: {lr: 1e-4}\n").replace("\n", newline).encode(encoding))
    assert (config.output_dir, config.optimizer.lr, config.data.sources[0].caption) == ("out", 1e-4, "café")


@pytest.mark.parametrize("text", ["no", "1984", "010", "1.10", "2024-01-02", "12:30"])
def test_text_that_yaml_takes_for_something_else_stays_text(load, text):
    assert load(MINIMAL, f"data.sources.0.caption={text}").data.sources[0].caption == text


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batchsize=2", "train.batchsize is not a key. Did you mean train.batch_size?"),
        ("optimiser.lr=1", "Did you mean optimizer?"),
        ("train.lr=1", "Did you mean optimizer.lr?"),
        ("optimizer.learning_rate=1", "Did you mean optimizer.lr?"),
        ("data.sources.0.repeat=2", "Did you mean data.sources.0.repeats?"),
        ("lora.zzz=1", "The keys there are kind, rank, alpha, "),
        ("method=dora", "method should be 'lora', 'full' or 'controlnet', but is 'dora'."),
        ("train.steps=ten", "train.steps should be a whole number, but is 'ten'."),
        ("train.steps=true", "train.steps should be a whole number"),
        ("train.steps=0", "train.steps should be greater than 0"),
        ("optimizer.lr=nan", "optimizer.lr should be a finite number"),
        ("train.compile=maybe", "train.compile should be auto, true or false, but is 'maybe'."),
        ("cache.vae_dtype=fp16", "cache.vae_dtype should be 'fp32' or 'bf16'"),
        ("cache.name=../up", "cache.name should be at most 100 letters"),
        ("data.background=whyte", "data.background should be a colour"),
        ("train.global_batch_size=6", "global_batch_size 6, which is not a multiple of batch_size 4"),
        ("train={steps: 1, epochs: 1}", "train has both steps and epochs"),
        ("train=5", "train should be a section with the keys steps, epochs"),
        ("model=", "model.path is required."),
        ("data.sources.3.path=x", "from 0 to 1"),
        ("output_dir.x=1", "a single value"),
        ("train.steps", "--set takes KEY=VALUE"),
    ],
)
def test_a_mistake_names_its_key_and_what_is_right(load, override, message):
    with pytest.raises(UsageError) as caught:
        load(MINIMAL, override)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "output_dir: again\n", "line 7: output_dir is set twice"),
        (MINIMAL + "train:\n\tsteps: 1\n", "line 8: .* no tabs"),
        (MINIMAL + "train.steps: 1\n", "Write it nested"),
        ("- a list", "key: value"),
        ("a: &a [*a]", "nested too deeply"),
        ("a: &0 [x, x]\n" + "".join(f"k{n}: &{n + 1} [*{n}, *{n}]\n" for n in range(40)), "more than 100,000 values"),
        ("#" * (2 << 20), "at most 1 MiB"),
        (b"\x89PNG\0\0\0\0\x81\x81", "not valid UTF-8"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(load, text, message):
    with pytest.raises(UsageError, match=f"(?s)run.yaml.*{message}"):
        load(text)


def test_the_config_reference_and_the_json_schema_are_current():
    assert config_reference.PAGE.read_text() == config_reference.render(), "run python -m tools.config_reference"
    assert config_reference.SCHEMA.read_text() == config_reference.render_schema(), "run the same"


def test_an_editor_accepts_the_shipped_configs_and_marks_mistakes():
    editor = jsonschema.Draft202012Validator(json.loads(config_reference.SCHEMA.read_text()))
    for file in ROOT.glob("configs/*.yaml"):
        editor.validate(yaml.safe_load(file.read_text()))
    minimal = yaml.safe_load(MINIMAL)
    editor.validate(minimal | {"data": {"sources": ["photos"]}, "lora": None})
    for mistake in ({"trian": {}}, {"train": {"steps": 0}}, {"optimizer": {"name": "sgd"}}, {"model": {}}):
        assert not editor.is_valid(minimal | mistake), mistake


def test_overrides(load):
    config = load(
        MINIMAL + "train: {steps: 5}\nlora:\n",
        "train.epochs=2",
        "data.sources.1=more",
        "data.sources.1.repeats=3",
        "lora.targets=[to_q]",
        "storage_options={anon: true, key: '123'}",
    )
    assert (config.train.steps, config.train.epochs, config.lora.targets) == (None, 2, ["to_q"])
    assert [(source.path, source.repeats) for source in config.data.sources] == [("photos", 1), ("more", 3)]
    assert config.storage_options == {"anon": True, "key": "123"}
    assert "123" not in dump_config(config) + repr(config)


@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"])), st.floats(1e-12, 10))
def test_a_dumped_config_reads_back(caption, lr):
    sources = [{"path": "p", "caption": caption}]
    config = Config(output_dir="o", model={"path": "m"}, data={"sources": sources}, optimizer={"lr": lr})
    assert Config.model_validate(parse_yaml(dump_config(config), "dump")).model_dump() == config.model_dump()


@given(st.text(" \n\t-:[]{}&*!|>'\"#,?<ab1", max_size=30))
def test_any_text_parses_as_yaml_does_or_is_refused_plainly(text):
    with suppress(UsageError):
        assert (parse_yaml(text, "text") is None) == (getattr(yaml.compose(text), "tag", ":null").endswith(":null"))


def test_a_bare_name_is_looked_up_here_and_then_among_the_shipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [load_config(name).method for name in ("sdxl.yaml", "sdxl-full")] == ["lora", "full"]
    (tmp_path / "sdxl.yaml").write_text(MINIMAL)
    assert load_config("sdxl.yaml").output_dir == "out"
    with pytest.raises(UsageError, match=r"no config file sdlx.yaml. The shipped ones are .*sdxl.yaml"):
        load_config("sdlx.yaml")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--help"], 0, "--phase"),
        (["--config", "sdxl.yaml", "--set", "sede=1"], 2, "Did you mean seed?"),
        (["--config", "sdxl.yaml"], 2, "--set data.sources.0.path="),
        (["--config", "sdxl-full.yaml"], 2, "--set data.sources.0.path="),
    ],
)
def test_help_and_mistakes_answer_without_importing_torch(arguments, status, message):
    with Job([sys.executable, "-X", "importtime", ROOT / "train.py", *arguments]) as job:
        log = job.finish(status).log
    imported = {line.split("|")[-1].strip() for line in log.splitlines() if line.startswith("import time")}
    assert "pydantic" in imported
    assert not imported & {"torch", "huggingface_hub", "pyarrow"}
    assert message in log
    assert "Traceback" not in log


def test_a_failure_is_json_too_and_cannot_drive_the_terminal():
    job = steadytune("run", "--config", "[red]\x1b[2J.yaml", "--json", status=2)
    assert job.result["exit_status"] == 2
    assert "[red]\\x1b[2J.yaml" in job.log
    assert "\x1b" not in job.log
