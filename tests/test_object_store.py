"""Sources and cache on a real S3 server."""

import gc
import json
import logging
import shutil
import threading
import time
import weakref
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.processes import free_port, started_ranks, steadytune
from tests.projects import assert_identical_runs, encoded, pairs, photo, sets, tar_members, write_tar
from tests.s3 import KEY, ON_MOTO, ON_SEAWEEDFS, SECRET, Relay, SeaweedServer, on_servers
from tests.tables import dataset_of
from trainer import RunError, UsageError
from trainer.cache.maintenance import prune_cache, verify_cache
from trainer.config import dump_config
from trainer.storage import locate, without_secrets
from trainer.storage.retries import Deadlines, StoreClient, options_for


@pytest.mark.exhaustive
@on_servers(ON_SEAWEEDFS)
def test_preprocess_into_a_bucket_then_train_through_a_restart_of_the_server(project, bucket):
    remote = (bucket.access(), f"cache.path={bucket.url}/cache", "storage.timeout=3", "train.steps=12")
    photos = f"data.sources.0.path={bucket.upload(project.photos, 'photos')}"
    shutil.rmtree(project.photos)
    slow = "slow_in_encoding:0:2"
    with started_ranks(project.file, *sets(*remote, photos), "--phase", "preprocess", ranks=2, fault=slow) as first:
        first[0].wait_until(lambda: bucket.files("cache/index/models*/*"))
        with bucket.server.frozen():
            first[0].wait_until(lambda: "Trying again" in first[0].log)
        logs = [job.finish().log for job in first]

    bucket.client.rm(f"{bucket.url}/photos", recursive=True)
    with started_ranks(project.file, *sets(*remote, photos), "--phase", "train", fault="slow_in_training:0:2") as (
        job,
    ):
        job.wait_until(lambda: "fault strikes" in job.log)
        with bucket.server.stopped():
            job.wait_until(lambda: "Trying again" in job.log)
        logs.append(job.finish().log)

    bucket.download("cache", project.cache)
    assert_identical_runs(project.output, project.train(photos, "train.steps=12", into="local", preprocess=False), 12)
    files = [file for folder in (project.output, project.cache) for file in folder.rglob("*") if file.is_file()]
    for data in (*(log.encode() for log in logs), *(file.read_bytes() for file in files)):
        assert SECRET.encode() not in data
        assert KEY.encode() not in data


@on_servers(ON_MOTO, ON_SEAWEEDFS)
def test_every_kind_of_source_in_a_bucket_is_exactly_incremental(project, bucket):
    expected, photos = project.identity(), pairs(project.photos)
    write_tar(project.folder / "packed/0.tar", tar_members(photos[:6]))
    write_tar(project.folder / "packed/1.tar", tar_members(photos[6:]))
    dataset_of(photos).to_parquet(project.folder / "packed/all.parquet")
    packed, folder = bucket.upload(project.folder / "packed", "packed"), bucket.upload(project.photos, "my photos #1")
    with Relay(bucket.server) as relay:
        remote = (bucket.access(relay.port), f"cache.path={bucket.url}/cache")
        for number, path in enumerate(
            (f"{packed}/{{0..1}}.tar", f"{packed}/*.parquet", f"{packed}/all.parquet", folder)
        ):
            settings = (*remote, f"data.sources.0.path={json.dumps(path)}")
            assert project.encodes(*settings) == ((0, 0) if number else (11, 5))
            assert project.manifest(*settings).marker.dataset == expected
            relay.requests.clear()
            project.preprocess(*settings)
            assert not [
                r
                for r in relay.requests
                if r.startswith("PUT")
                or (r.startswith("GET") and r.endswith((".tar", ".jpg", ".txt", "all.parquet", ".safetensors")))
            ]

        bucket.client.pipe_file(f"{folder}/01.png", encoded(photo(99)))
        assert project.encodes(*settings) == (1, 0)
        shard = min(bucket.files("cache/shards/*/*"), key=bucket.client.size)
        bucket.client.pipe_file(shard, bucket.client.cat_file(shard)[:-1] + b"\xff")
        assert [damage.file for damage in verify_cache(project.config(*settings)).damaged] == [f"s3://{shard}"]
        assert project.encodes(*settings) == (1, 0)
        assert prune_cache(project.config(*settings), forget=(), min_age_hours=24, dry_run=False).manifests >= 4
        assert len(bucket.files("cache/manifests/*/manifest.json")) == 1
        assert not verify_cache(project.config(*settings)).damaged


@pytest.mark.exhaustive
def test_training_fetches_only_its_samples_and_a_mirror_keeps_what_fits(project, bucket):
    cache = f"cache.path={bucket.url}/cache"
    project.preprocess(bucket.access(), cache)
    mirror = project.folder / "mirror"

    def fetches(name, *overrides):
        with Relay(bucket.server) as relay:
            output = project.train(bucket.access(relay.port), cache, "data=", *overrides, into=name, preprocess=False)
        if name != "plain":
            assert_identical_runs(output, project.folder / "plain", 6)
        return sum(r.endswith(".safetensors") for r in relay.requests) - 1  # one shows that the cache is readable

    def mirrored():
        return list(mirror.glob("*/*/*"))

    plain = fetches("plain")
    assert 37 <= plain <= 37 + 5 * 8, "a request for each of 37 samples, and a few for the five captions"
    assert fetches("cold", f"cache.mirror={mirror}") <= plain
    assert fetches("warm", f"cache.mirror={mirror}") == 0
    assert len(mirrored()) == 16
    damaged = mirrored()[0]
    damaged.write_bytes(bytes(damaged.stat().st_size))
    assert fetches("healed", f"cache.mirror={mirror}") >= 1
    assert any(damaged.read_bytes())

    assert fetches("small", f"cache.mirror={mirror}", "cache.mirror_gb=0.00005") > 0
    assert 30_000 < sum(file.stat().st_size for file in mirrored()) <= 50_000

    stale = {file.parent for file in mirrored()}
    other = ("cache.dtype=fp16", f"cache.mirror={mirror}", "cache.mirror_gb=0.00007")
    project.train(*other, into="other-data")
    assert len([file for file in mirrored() if file.parent not in stale]) == 16, "it displaces the earlier data set"


def test_a_frozen_server_ends_the_run_in_time_and_skips_no_image(project, bucket, monkeypatch):
    settings = (bucket.access(), f"data.sources.0.path={bucket.upload(project.photos, 'photos')}")
    config = project.config(*settings, "storage.timeout=0.5", "storage.patience=2")
    image = config.locate(config.data.sources[0].path) / "01.png"
    assert image.read_range(1, 3) == b"PNG"
    assert image.read_range(image.info().size, 5) == b""
    with bucket.server.frozen(), pytest.raises(RunError, match=r"Cannot read s3://.*01.png: .* Gave up after 2 s"):
        image.read()

    def fail(location):
        raise RunError(f"Cannot read {location}")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="Cannot read s3://"):
        patch.setattr(type(image), "read", fail)
        project.preprocess(*settings)
    assert project.preprocess(*settings).skipped == []


@on_servers(ON_MOTO, ON_SEAWEEDFS)
def test_a_wrong_set_up_is_refused_at_once_and_shows_no_secret(project, bucket):
    def refusal(*overrides):
        log = steadytune("run", "--config", project.file, *sets(bucket.access(), *overrides), status=2).log
        assert "Traceback" not in log
        assert "hunter2" not in log
        return log

    assert "does not exist" in refusal(f"data.sources.0.path={bucket.url}/nothing")
    assert "Protocol not known" in refusal("cache.path=s4://me:hunter2@bucket/cache")
    if isinstance(bucket.server, SeaweedServer):
        assert "Check the URL, storage_options and the credentials" in refusal(
            f"cache.path={bucket.url}", "storage_options.secret=hunter2"
        )
    else:
        assert "its bucket does not exist" in refusal("cache.path=s3://absent/cache")


def test_shards_on_a_web_server(project, caplog):
    caplog.set_level(logging.INFO)
    expected, photos, port = project.identity(), pairs(project.photos), free_port()
    for name, some in {"0": photos[:6], "1": photos[6:], "all": photos}.items():
        write_tar(project.folder / f"{name}.tar", tar_members(some))
    with ThreadingHTTPServer(
        ("127.0.0.1", port), partial(SimpleHTTPRequestHandler, directory=project.folder)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            for url in (
                f"http://127.0.0.1:{port}/{{0..1}}.tar?sig=hunter2",
                f"http://me:hunter2@127.0.0.1:{port}/all.tar?sig=hunter2",
            ):
                assert project.identity(f"data.sources.0.path={url}") == expected
        finally:
            server.shutdown()
    assert "hunter2" not in dump_config(project.config(f"data.sources.0.path={url}")) + caplog.text
    assert "hunter2" not in project.manifest().marker.model_dump_json() + str(project.manifest().table("texts"))


class StuckFileSystem(MemoryFileSystem):
    protocol = "stuck"

    def cat_file(self, *_, **__):
        time.sleep(60)


def test_any_file_system_of_fsspec_can_hold_a_cache_and_gets_a_deadline(project):
    project.set("train.steps=2")  # which is more than an epoch
    assert_identical_runs(project.train(f"cache.path=memory://{project.folder.name}"), project.train(into="local"), 2)
    fsspec.register_implementation("stuck", StuckFileSystem, clobber=True)
    with pytest.raises(RunError, match="no answer"):
        locate("stuck://file", {}, timeout=0.1, patience=0.2).read()
    with pytest.raises(UsageError, match="needs a package that is not installed"):
        locate("abfs://container", {}, timeout=10, patience=10)


def test_options_go_only_where_they_belong():
    options = {"key": "all", "token": "aws", "s3://photos": {"key": "photos"}, "hf://": {"token": "hub"}}
    assert options_for("s3://photos/a", options) == {"key": "photos", "token": "aws"}
    assert options_for("s3://photos-2/a", options) == {"key": "all", "token": "aws"}
    assert options_for("hf://datasets/a/b@main", options) == {"token": "hub"}
    assert options_for("https://example.com/a.tar", options) == {}


@pytest.mark.parametrize(
    ("text", "safe"),
    [
        ("s3://AKIA:se/cr+et@bucket/a", "s3://bucket/a"),
        ("at 'https://token@host:8/a.tar?X-Amz-Signature=1&b=2': no", "at 'https://host:8/a.tar': no"),
        ("hf://datasets/a/b@main/c", "hf://datasets/a/b@main/c"),
        ("http://host:80/me@2x.png", "http://host:80/me@2x.png"),
        ("the key hunter2 is wrong", "the key *** is wrong"),
    ],
)
def test_secrets_are_taken_out_of_text(text, safe):
    assert without_secrets(text, {"client_kwargs": {"password": "hunter2"}}) == safe


@pytest.mark.parametrize("failures", [0, 1])
def test_an_upload_is_freed_without_the_garbage_collector(failures):
    """A large build turns the collector's full passes off, so a cycle would keep every uploaded shard in memory."""
    client = StoreClient("memory://bucket", {}, Deadlines(timeout=5, patience=5))
    errors = [ConnectionResetError] * failures

    class Upload:
        def __call__(self, seconds):
            if errors:
                raise errors.pop()

    upload = Upload()
    is_alive = weakref.ref(upload)
    gc.disable()
    try:
        client.retry("write", upload)
        del upload
        assert not errors and is_alive() is None
    finally:
        gc.enable()
