"""No command that writes results destroys what is already there."""

import json
import os
import shutil
from pathlib import Path

import pytest

import trainer
from tests.hub import Hub
from tests.projects import rarely, write_files
from tests.seams import Seams
from trainer.checkpoint.output import Output
from trainer.commands import compare
from trainer.commands.preview import write_preview
from trainer.export.hub import push
from trainer.storage import LocalLocation, placing
from trainer.storage.remote import RemoteLocation

LORA, COMFY = "pytorch_lora_weights.safetensors", "lora.comfy.safetensors"
QUICK = ("train.steps=2", "train.global_batch_size=2", "optimizer={lr: 0.02}", "checkpoint.every=1")


def contents(folder):
    folder = LocalLocation(folder) if isinstance(folder, Path) else folder
    return {file.path: (folder / file.path).read() for file in folder.files()}


def place(request, project, in_store):
    """A folder on a disk or in an object store, and the settings that reach it."""
    if not in_store:
        return str(project.folder / "place"), []
    bucket = request.getfixturevalue("bucket")
    return f"{bucket.url}/place", [bucket.access()]


def test_a_controlnet_leaves_the_users_other_controlnets(family_project, tmp_path):
    project = family_project("sd1-controlnet")
    project.train(*QUICK, "train.steps=1")
    write_files(tmp_path, mine := {"controlnet/depth.safetensors": b"mine"})
    for _ in range(2):
        assert trainer.export_checkpoint(project.config(), out=tmp_path) == [str(tmp_path / "controlnet-v2")]
    assert contents(tmp_path).items() > mine.items()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["controlnet", "controlnet-v2"]


@pytest.mark.parametrize("in_store", [False, rarely(True)])
def test_two_exports_share_a_folder_and_a_repeat_adds_nothing(project, request, in_store):
    out, access = place(request, project, in_store)
    config = project.config(*QUICK, *access, "export.title=thé")
    trainer.train(config)
    formats = ["lora", "pipeline", "single-file"]
    trainer.export_checkpoint(config, checkpoint=1, formats=formats, out=out)
    first = contents(config.locate(out))
    second = trainer.export_checkpoint(config, checkpoint=2, formats=formats, out=out)
    names = ["pytorch_lora_weights-v2.safetensors", "lora.comfy-v2.safetensors", "pipeline-v2", "model-v2.safetensors"]
    assert second == [f"{out}/{name}" for name in names]
    both = contents(config.locate(out))
    assert both.items() > first.items() and len(both) == 2 * len(first)
    assert trainer.export_checkpoint(config, checkpoint=2, formats=formats, out=out) == second
    assert contents(config.locate(out)) == both


def test_an_export_in_bf16_leaves_the_snapshot_and_can_be_selected(project):
    settings = (*QUICK, "export.every=2", "lora.kind=dora")
    snapshot = contents(project.train(*settings) / "export/step-2")
    file, _ = trainer.export_checkpoint(project.config(*settings, "export.dtype=bf16"), checkpoint=2)
    assert contents(project.output / "export/step-2").items() > snapshot.items()
    again, _ = trainer.export_checkpoint(project.config(*settings, "export.dtype=bf16"), checkpoint=file)
    assert Path(again).read_bytes() == Path(file).read_bytes()


@pytest.mark.parametrize("in_store", [False, rarely(True)])
def test_extending_a_run_moves_its_export_to_the_folder_of_its_step(project, request, in_store):
    out, access = place(request, project, in_store)
    settings = (*QUICK, *access, f"output_dir={out}", "checkpoint.keep=1")
    export = Output.of(project.config(*settings)).export
    trainer.train(project.config(*settings, "export.merged=true"))
    (export / "pipeline/notes.txt").write(b"mine")
    (export / "README.md").write((export / "README.md").read() + b"It likes the beach.")
    earlier = contents(export)
    trainer.train(project.config(*settings, "train.steps=3"))
    extended = contents(export)
    assert contents(export / "step-2") == earlier
    assert {path for path in extended if not path.startswith("step-2/")} == {LORA, COMFY, "README.md"}
    assert b"| Steps | 3," in extended["README.md"]
    trainer.train(project.config(*settings, "train.steps=3"))
    assert contents(export) == extended


def test_a_run_keeps_the_users_files_in_its_export_folder(project):
    export = project.output / "export"
    write_files(export, {"README.md": "my notes", "notes.txt": "more"})
    project.train(*QUICK)
    card = (export / "README-v2.md").read_bytes()
    write_files(export, {LORA: "my LoRA", f"step-3/{LORA}": "my other LoRA"})
    project.train(*QUICK, "train.steps=3", "export.every=3")
    kept = {"README.md": b"my notes", "notes.txt": b"more", "step-2/README.md": card}
    kept |= {f"earlier-{LORA}": b"my LoRA", f"step-3/earlier-{LORA}": b"my other LoRA"}
    assert contents(export).items() > kept.items()
    assert (export / LORA).read_bytes() == (export / "step-3" / LORA).read_bytes()


@pytest.mark.parametrize("killed_at", range(6))
def test_a_move_in_a_store_that_is_cut_short_is_completed_by_the_next(project, killed_at):
    root = project.config().locate(f"memory://{project.folder.name}")
    files = {"model_index.json": b"{}", "unet/config.json": b"[]", "unet/weights": b"123"}
    for path, data in files.items():
        (root / "pipeline" / path).write(data)
    calls = iter(range(99))

    def die(call, *arguments):
        if next(calls) == killed_at:
            raise ZeroDivisionError
        call(*arguments)

    with Seams() as seams, pytest.raises(ZeroDivisionError):
        seams.wrap(RemoteLocation, "upload", die)
        seams.wrap(RemoteLocation, "remove", die)
        placing.move_beside(root, root / "out", ["pipeline"])
    found = [contents(root / "pipeline"), contents(root / "out/pipeline")]
    assert files in found
    assert all(folder == files for folder in found if "model_index.json" in folder)
    placing.move_beside(root, root / "out", ["pipeline"])
    assert contents(root) == {f"out/pipeline/{path}": data for path, data in files.items()}


def test_a_link_to_a_result_is_not_taken_for_a_copy_of_it(tmp_path):
    write_files(tmp_path, {"weights": "the only copy"})
    (tmp_path / "aside").mkdir()
    (tmp_path / "aside/weights").symlink_to(tmp_path / "weights")
    placing.set_aside(LocalLocation(tmp_path / "weights"), LocalLocation(tmp_path / "aside"), "weights")
    assert (tmp_path / "aside/weights-v2").read_text() == "the only copy"


def test_compare_keeps_its_earlier_page_and_leaves_out_another_runs_snapshots(project, tmp_path):
    settings = (*QUICK, "export.every=1", "checkpoint.keep=1", "sample={prompts: [a dog], steps: 1}")
    other = project.train(*settings, "train.steps=4", "seed=1", into="other")
    output = project.train(*settings, "train.steps=3")
    shutil.copytree(other / "export/step-4", output / "export/step-4")
    shutil.copytree(other / "export/step-1", output / "export/step-1", dirs_exist_ok=True)
    os.utime(output / "export/step-1" / LORA, (0, (other / "export/step-1" / LORA).stat().st_mtime - 3600))
    starts = output / "starts.jsonl"
    starts.write_text(json.dumps({"step": 0, "time": 1}) + "\n" + starts.read_text())
    page = tmp_path / "page"
    shown = compare.compare_runs(compare.CompareRequest([str(output)], str(page)))
    assert [row["step"] for row in shown["rows"]] == [0, 2, 3]
    with pytest.raises(trainer.UsageError, match="no step 4, only 2, 3"):
        trainer.export_checkpoint(project.config(), checkpoint=4)

    first = (page / "index.html").read_bytes()
    for _ in range(2):
        compare.compare_runs(compare.CompareRequest([str(output)], str(page), steps=[3]))
    assert [file.read_bytes() for file in page.glob("earlier-index*")] == [first]
    write_files(tmp_path, {"site/comparison.json": "{}"})
    with pytest.raises(trainer.UsageError, match="not an earlier comparison"):
        compare.compare_runs(compare.CompareRequest([str(output)], str(tmp_path / "site")))


def test_a_preview_replaces_only_the_files_that_an_earlier_one_listed(project):
    write_files(project.folder, {"mine/samples.jsonl": json.dumps({"image": "cat.png", "source": "me"})})
    with pytest.raises(trainer.UsageError, match=r"samples\.jsonl that no preview wrote"):
        write_preview(project.config(), str(project.folder / "mine"), None)
    out = project.folder / "preview"
    write_preview(project.config(), str(out), 3)
    write_files(out, {"images/000007.png": "mine"})
    write_preview(project.config(), str(out), 2)
    assert sorted(contents(out / "images")) == ["000000.png", "000001.png", "000007.png"]
    with pytest.raises(trainer.UsageError, match=r"000007\.png, which no preview wrote"):
        write_preview(project.config(), str(out), None)


def test_an_upload_keeps_the_repositorys_readme_and_drops_outdated_shards(tmp_path, monkeypatch):
    weights = "pipeline/unet/diffusion_pytorch_model"
    outdated = [f"{weights}-00001-of-00002.safetensors", f"{weights}.safetensors.index.json"]
    write_files(tmp_path / "repository", dict.fromkeys(["README.md", "pipeline/unet/notes.txt", *outdated], "mine"))
    write_files(tmp_path / "export", new := {"README.md": b"card", f"{weights}.safetensors": b"weights"})
    with Hub({"me/mine": tmp_path / "repository"}, tmp_path) as hub:
        hub.serve_this_process(monkeypatch)
        push("me/mine", {path: LocalLocation(tmp_path / "export" / path) for path in new}, step=1)
    assert hub.uploaded == {"README-steadytune.md": b"card", f"{weights}.safetensors": b"weights"}
    assert hub.deleted == outdated
