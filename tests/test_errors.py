"""A failure that a user can cause or cure is a message with the file and the remedy, and has no secret in it."""

import json
import re
import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

import trainer
from tests.disks import fail_reads, small_disk, with_mode
from tests.processes import ForkedJob, started_ranks
from tests.projects import encoded, pairs, photo, rarely, sets, tar_members, write_tar
from tests.seams import Seams
from trainer import RunError, SteadyTuneError, UsageError
from trainer.cache.maintenance import verify_cache
from trainer.commands.importing import import_config
from trainer.commands.status import status_of
from trainer.config import dump_config, plain_config
from trainer.storage import LocalLocation, StorageError

DEEP = "[" * 700 + '"a dog"' + "]" * 700


@pytest.fixture
def project(project):
    return project.set("train.global_batch_size=2")


@pytest.fixture
def url():
    """On a port that the test holds and does not listen on, in case anything connects."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"https://127.0.0.1:{held.getsockname()[1]}/a.safetensors"


@pytest.fixture
def signed(url):
    return url.replace("//", "//me:hunter2@") + "?sig=hunter2"


@pytest.mark.parametrize(
    ("kind", "file", "to_store"),
    [
        ("pipeline", "pipeline", False),
        ("single-file", "model.safetensors", False),
        rarely("pipeline", "steadytune-", True),
        ("single-file", "steadytune-", True),
    ],
)
def test_a_full_disk_in_an_export_is_named(project, kind, file, to_store):
    disk = project.folder / "disk"
    out = "memory://export" if to_store else disk
    command = ["export", "--config", project.file, "--checkpoint", "base", "--format", kind, "--out", out]
    with ForkedJob(command, {"TMPDIR": str(disk)} if to_store else {}, prepare=small_disk(disk, 64)) as job:
        log = job.finish(status=1).log
    assert re.search(f"Error: Cannot write {disk}/{file}.*: the disk is full.* free some space", log), log
    assert ("TMPDIR" in log) == to_store
    assert "Traceback" not in log


@pytest.mark.exhaustive
def test_a_full_tmpdir_is_named_when_a_lora_is_read(project):
    project.train("train.steps=1")
    disk = project.folder / "disk"
    with ForkedJob(["export", "--config", project.file], {"TMPDIR": str(disk)}, prepare=small_disk(disk, 8)) as job:
        assert re.search(f"Error: Cannot write {disk}/.*: the disk is full.* TMPDIR", job.finish(status=1).log), job.log


@pytest.mark.parametrize("read", [LocalLocation.read, lambda file: file.read_range(0, 8)], ids=["whole", "range"])
def test_each_way_of_being_unreadable_has_its_remedy(tmp_path, read):
    file = LocalLocation(tmp_path / "folder/file")
    with pytest.raises(FileNotFoundError):
        read(file)
    file.write(b"content")
    with with_mode(0, file.path), pytest.raises(StorageError, match=f"Cannot read {file}: permission .* its owner"):
        read(file)
    for look_up in (file.info, file.exists, LocalLocation(tmp_path).files):
        with with_mode(0, file.path.parent), pytest.raises(StorageError, match=f"{tmp_path}/folder.*: permission"):
            look_up()
    fail_reads(file.path)
    with pytest.raises(StorageError, match=f"Cannot read {file}: Input/output error. Check the disk"):
        read(file)
    with pytest.raises(StorageError, match=r"folder: it is a folder\. Move it away"):
        read(LocalLocation(file.path.parent))


def test_an_unreadable_file_of_the_cache_is_named_and_then_replaced(project, caplog):
    project.preprocess()
    for pattern in ("names/*", "manifests/*/manifest.json", "manifests/*/entries.*", "shards/*/*"):
        file = min(project.cache.glob(pattern))
        with with_mode(0, file):
            with pytest.raises(RunError, match=f"Cannot read {file}: permission is denied. Check"):
                project.train(preprocess=False)
            if file.suffix == ".safetensors":
                assert [damage.file for damage in verify_cache(project.config()).damaged] == [str(file)]
            project.preprocess()
            assert not verify_cache(project.config()).damaged
    fail_reads(index := min(project.cache.glob("index/images*/*")))
    assert project.encodes() == (0, 0)
    assert f"{index} cannot be read" in caplog.text


def test_an_unreadable_checkpoint_is_named_and_not_passed_over(project):
    """It may be whole, and to resume from the one before would replace it."""
    project.train("train.steps=2", "checkpoint.every=1")
    for name in ("checkpoint.json", "weights-00000.safetensors"):
        with with_mode(0, file := project.output / "checkpoints/step-2" / name):
            for use in (trainer.train, trainer.export_checkpoint):
                with pytest.raises(RunError, match=f"Cannot read {file}: permission is denied"):
                    use(project.config())
    with with_mode(0, project.output / "status.json"):
        assert status_of(LocalLocation(project.output)).state == "done"


def test_an_unreadable_single_file_is_not_called_missing(project):
    (file := project.folder / "vae.safetensors").touch()
    with with_mode(0, file), pytest.raises(RunError, match=f"Cannot read {file}: permission is denied"):
        project.preprocess(f"model.vae={file}")


def test_an_unreadable_image_or_caption_skips_only_that_image(project):
    fail_reads(project.photos / "01.png")
    fail_reads(project.photos / "02.txt")
    skipped = project.preprocess("data.max_skipped=0.5").skipped
    assert [item.reason.count("cannot be read: Input/output error") for item in skipped] == [1, 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vae/diffusion_pytorch_model.safetensors", OSError, "Cannot read .*vae/diffusion.*: Input/output error"),
        ("tokenizer/tokenizer.json", None, "tokenizer lacks a vocabulary"),
        ("tokenizer/tokenizer.json", "{}", "Cannot load .*tokenizer. Is its download complete"),
        ("tokenizer/tokenizer_config.json", None, "tokenizer lacks its tokenizer_config.json"),
        ("text_encoder/config.json", "{", "Cannot read .*text_encoder/config.json: .* Download or copy it again"),
        ("vae/config.json", f'{{"a": {DEEP}}}', "vae/config.json: it is nested too deeply"),
    ],
    ids=range(6),
)
def test_a_models_damaged_file_is_named(project, name, content, message):
    model, own = project.own_model()
    if content is OSError:
        fail_reads(model / name)
    elif content is None:
        (model / name).unlink()
    else:
        (model / name).write_text(content)
    with pytest.raises(SteadyTuneError, match=message):
        project.preprocess(own)


def test_deep_nesting_is_refused_with_the_files_name(project):
    (project.photos / "metadata.jsonl").write_text(f'{{"file_name": "01.png", "text": {DEEP}}}')
    with pytest.raises(UsageError, match=r"metadata.jsonl: line 1 .*nested too deeply"):
        project.preprocess()
    (project.photos / "metadata.jsonl").unlink()

    members = [*tar_members([(project.photos / "01.png", "a cat")]), ("1.png", encoded(photo(1))), ("1.json", DEEP)]
    (skipped,) = project.preprocess(f"data.sources.0.path={write_tar(project.folder / 'a.tar', members)}").skipped
    assert "1.json: it is nested too deeply" in skipped.reason

    (file := project.folder / "config.json").write_text(f'{{"pretrained_model_name_or_path": "a/b", "x": {DEEP}}}')
    with pytest.raises(UsageError, match=r"config\.json .*nested too deeply"):
        import_config(file, project.folder / "new.yaml")
    with pytest.raises(UsageError, match=r"config\.json .*nested too deeply"):
        project.train(f"distributed.deepspeed_config={file}")
    with pytest.raises(UsageError, match=r"run\.yaml .*nested too deeply"):
        project.config("storage_options" + ".a" * 700 + "=1")


def test_storage_options_that_only_look_typed_stay_text(project):
    options = "{api_version: 2024-13-01, since: 2024-12-01, id: 0x_, anon: true, retries: 3}"
    expected = {"api_version": "2024-13-01", "since": "2024-12-01", "id": "0x_", "anon": True, "retries": 3}
    assert project.config(f"storage_options={options}").storage_options == expected


@pytest.mark.parametrize(
    "key", ["output_dir", "model.path", "cache.path", "data.sources.0.path", "distributed.deepspeed_config"]
)
@pytest.mark.parametrize(("path", "message"), [("~nobody-here/a", "unknown user"), ('"a\\0b"', "NUL")])
def test_an_impossible_path_is_refused(project, key, path, message):
    with pytest.raises(UsageError, match=message):
        project.train(f"{key}={path}")


PEAK = """
import sys
from pathlib import Path
from trainer.data.buckets import Buckets
from trainer.data.images import render
data, view = Path(sys.argv[1]).read_bytes(), Buckets(64, 8, 4).fit(4096, 4096)
def resident(key):
    return int(Path("/proc/self/status").read_text().partition(key)[2].split()[0]) * 1024
before = resident("VmRSS:")
render(data, view, "white")
print((resident("VmHWM:") - before) / 4096**2)
"""


def test_a_transparent_image_is_decoded_without_whole_copies(tmp_path):
    Image.new("RGBA", (4096, 4096), (9, 9, 9, 99)).save(file := tmp_path / "large.png", compress_level=1)
    bytes_per_pixel = float(subprocess.check_output([sys.executable, "-c", PEAK, file], timeout=120))
    assert bytes_per_pixel < 11, "the decoded image and the opaque one, at 4 bytes each, and a strip"


def test_an_image_too_large_for_the_memory_is_skipped_and_tried_again(project, seams):
    def resize(original, image, *args, **kwargs):
        if image.size == (50, 90):
            raise MemoryError
        return original(image, *args, **kwargs)

    seams.wrap(Image.Image, "resize", resize)
    (skipped,) = project.preprocess().skipped
    assert skipped.source.endswith("10.jpg")
    assert "not enough memory to decode it; scale it down" in skipped.reason
    seams.close()
    assert project.encodes() == (1, 0)


@pytest.mark.parametrize("key", ["model.path", "model.vae", "model.base", "cache.mirror"])
def test_a_refused_url_is_shown_without_its_secrets(project, url, signed, key):
    single = [f"model.path={project.folder}/model.safetensors"] * (key == "model.base")
    if single:
        trainer.export_checkpoint(project.config(), checkpoint="base", formats=["single-file"], out=project.folder)
    with pytest.raises(UsageError, match=re.escape(url)) as raised:
        project.train(*single, f"{key}={signed}")
    assert "hunter2" not in repr(raised.value)


def test_no_message_can_carry_a_secret(project, url, signed):
    with pytest.raises(UsageError, match="there is no memory://masks") as mask:
        project.preprocess("data.sources.0.mask=memory://masks?sig=hunter2")
    with pytest.raises(UsageError, match="There is no config file") as file:
        trainer.load_config(signed)
    with pytest.raises(UsageError, match=r"begins with \* in quotes") as alias:
        project.config("storage_options={secret: *hunter2}")
    assert "hunter2" not in f"{mask.value}{file.value}{alias.value}"
    assert str(RunError(f"See {signed}. Or ({signed})")) == f"See {url}. Or ({url})"


def test_a_stored_config_has_no_urls_secret_under_any_key(project, url, signed):
    keys = ["output_dir", "lora.init_from", "cache.path", "cache.mirror", "data.sources.0.path", "data.sources.0.mask"]
    keys += ["model.path", "model.base", "model.vae"]
    config = project.config(*(f"{key}={signed}" for key in keys), f"captions.prefix=from {url}?q=b")
    assert json.dumps(plain_config(config)).count(f'"{url}"') == len(keys)
    assert "hunter2" not in dump_config(config)
    assert plain_config(config)["captions"]["prefix"] == f"from {url}?q=b"


def fail_as_a_library_does(url):
    def fail(_):
        raise RuntimeError(f"bad answer from {url}")

    Seams().on_update(2, fail)


def test_nothing_that_a_run_prints_or_stores_has_a_secret(project, tmp_path_factory):
    write_tar((served := tmp_path_factory.mktemp("served")) / "all.tar", tar_members(pairs(project.photos)))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://me:hunter2@127.0.0.1:{server.server_port}/all.tar?sig=hunter2"
        settings = (f"data.sources.0.path={url}", "storage_options.secret=hunter2")
        arguments = ["--json", *sets(*settings)]
        try:
            project.train(*settings, "train.steps=1")
            with started_ranks(project.file, *arguments, ranks=2, prepare=partial(fail_as_a_library_does, url)) as jobs:
                assert "hunter2" not in "".join(job.finish(status=1).log for job in jobs)
                assert f"bad answer from http://127.0.0.1:{server.server_port}/all.tar" in jobs[0].result["error"]
        finally:
            server.shutdown()
    stored = [file for folder in (project.output, project.cache) for file in folder.rglob("*") if file.is_file()]
    assert {"incident.json", "report.html", "README.md", "checkpoint.json"} <= {file.name for file in stored}
    assert not [file for file in stored if b"hunter2" in file.read_bytes()]
    assert "hunter2" not in str(project.manifest().table("texts"))
