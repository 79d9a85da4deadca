"""Every wait has an end, only what failed is retried, and bytes moved are progress."""

import fcntl
import os
import re
import signal
import threading
import time
from collections import Counter
from functools import partial
from urllib.parse import unquote

import fsspec
import huggingface_hub
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.hub import Hub
from tests.processes import ForkedJob
from tests.projects import write_files
from tests.s3 import ON_MOTO, ON_SEAWEEDFS, Relay, on_servers
from trainer import RunError, UsageError
from trainer.base import activity
from trainer.export.hub import push
from trainer.families.loading.host_lock import host_lock
from trainer.families.loading.repository import Repository
from trainer.storage import LocalLocation, locate

MIB = 1 << 20


def through(relay, bucket, timeout=60, patience=60):
    return locate(bucket.url, bucket.server.options(relay.port), timeout=timeout, patience=patience)


def once(pattern):
    """For a Relay: the first request that matches fails."""
    seen = []
    return lambda request: bool(re.search(pattern, request)) and not seen and not seen.append(request)


@pytest.fixture
def progress(seams):
    """The times at which anything has counted as progress."""
    times = []

    def advance(original, phase, *args):
        before = phase.last_progress
        original(phase, *args)
        times.extend({phase.last_progress} - {before})

    seams.wrap(activity.Phase, "advance", advance)
    return times


@pytest.mark.parametrize("how", ["write", "upload"])
@on_servers(ON_MOTO, ON_SEAWEEDFS)
def test_a_failed_part_of_an_upload_is_sent_again_alone(bucket, seams, tmp_path, how):
    seams.set_internal("upload part bytes", 5 * MIB)
    (file := tmp_path / "file").write_bytes(data := os.urandom(11 * MIB))
    with Relay(bucket.server, fails=once("partNumber=2")) as relay:
        getattr(through(relay, bucket) / "large", how)(data if how == "write" else file)
    assert Counter(re.findall(r"partNumber=(\d+)", " ".join(relay.requests))) == {"1": 1, "2": 2, "3": 1}
    assert bucket.client.cat_file(f"{bucket.url}/large") == data


@on_servers(ON_MOTO, ON_SEAWEEDFS)
def test_an_upload_that_is_given_up_leaves_the_earlier_object_and_no_parts(bucket, seams):
    seams.set_internal("upload part bytes", 5 * MIB)
    bucket.client.pipe_file(f"{bucket.url}/large", b"earlier")
    with (
        Relay(bucket.server, fails=lambda request: "partNumber=2" in request) as relay,
        pytest.raises(RunError, match=r"Cannot write s3://.*large: .* Gave up after 0.3 s"),
    ):
        (through(relay, bucket, patience=0.3) / "large").write(bytes(6 * MIB))
    assert bucket.client.cat_file(f"{bucket.url}/large") == b"earlier"
    prefix = bucket.url.rpartition("/")[2]
    assert not [upload for upload in bucket.client.list_multipart_uploads("ready") if prefix in upload["Key"]]


@on_servers(ON_MOTO, ON_SEAWEEDFS)
def test_an_upload_that_the_store_has_forgotten_starts_again(bucket, seams):
    def forget(request):
        if "partNumber=2" in request and not forgotten:
            forgotten.append(upload := re.search(r"uploadId=([^&]*)", request)[1])
            name, key, _ = bucket.client.split_path(f"{bucket.url}/large")
            bucket.client.call_s3("abort_multipart_upload", Bucket=name, Key=key, UploadId=unquote(upload))

    forgotten = []
    seams.set_internal("upload part bytes", 5 * MIB)
    with Relay(bucket.server, fails=forget) as relay:
        (through(relay, bucket, patience=5) / "large").write(data := os.urandom(6 * MIB))
    assert len([request for request in relay.requests if request.endswith("?uploads")]) == 2
    assert bucket.client.cat_file(f"{bucket.url}/large") == data


@pytest.mark.exhaustive
@on_servers(ON_SEAWEEDFS)
def test_a_slow_upload_is_progress_and_outlasts_its_timeout(bucket, seams, progress):
    seams.set_internal("upload part bytes", 64 * MIB)
    bucket.client.pipe_file(f"{bucket.url}/first", bytes(9 * MIB))  # a new SeaweedFS takes seconds over that
    with Relay(bucket.server, upload_rate=16 * MIB) as relay:
        file = through(relay, bucket, timeout=2, patience=0.1) / "slow"
        progress.clear()
        file.write(bytes(48 * MIB))
    assert len([request for request in relay.requests if request.startswith("PUT")]) == 1
    assert len(progress) >= 4


@pytest.mark.exhaustive
def test_an_upload_to_a_frozen_server_ends(bucket):
    file = locate(bucket.url, bucket.server.options(), timeout=0.3, patience=0.1) / "large"
    with bucket.server.frozen(), pytest.raises(RunError, match=r"Cannot write .* Gave up"):
        file.write(bytes(15 * MIB))


def test_patience_starts_at_the_first_failure(bucket):
    with Relay(bucket.server, delay=0.6, fails=once("^PUT")) as relay:
        (through(relay, bucket, patience=0.5) / "late").write(b"arrived")
    assert bucket.client.cat_file(f"{bucket.url}/late") == b"arrived"


@on_servers(ON_MOTO, ON_SEAWEEDFS)
def test_each_page_of_a_listing_is_progress_and_is_retried_alone(bucket, seams, progress):
    seams.set_internal("listing page keys", 2)
    names = [f"{number} é+.png" for number in range(7)]
    bucket.client.pipe({f"{bucket.url}/{name}": b"x" for name in names} | {f"{bucket.url}-beside": b"x"})
    with Relay(bucket.server, fails=once("continuation-token")) as relay:
        folder = through(relay, bucket)
        progress.clear()
        files = folder.files()
    assert (len(progress), len(relay.requests)) == (4, 5)
    assert [(file.path, file.size) for file in files] == [(name, 1) for name in names]
    assert (
        files[0].stamp == (locate(bucket.url, bucket.server.options(), timeout=9, patience=9) / names[0]).info().stamp
    )


@pytest.mark.parametrize("size", [0, 999, 1000, 4500])
@on_servers(ON_MOTO, ON_SEAWEEDFS)
def test_each_block_of_a_download_is_retried_alone(bucket, seams, size):
    seams.set_internal("download block bytes", 1000)
    bucket.client.pipe_file(f"{bucket.url}/file", data := os.urandom(size))
    answers = iter([False, False, False, True])  # not by the list's length, which requests in parallel can skip
    with Relay(bucket.server, fails=lambda _: next(answers, False)) as relay:
        assert (through(relay, bucket) / "file").read() == data
    gets = [request for request in relay.requests if request.startswith("GET")]
    assert len(gets) == (6 if size == 4500 else 1)


def test_a_file_systems_own_upload_reports_its_progress(tmp_path, progress):
    class Slow(MemoryFileSystem):
        protocol = "slow"

        def put_file(self, *_, callback):
            for _ in range(10):
                callback.relative_update(1)

    fsspec.register_implementation("slow", Slow, clobber=True)
    (tmp_path / "file").touch()
    locate("slow://file", {}, timeout=9, patience=9).upload(tmp_path / "file")
    assert len(progress) > 10


def test_local_copies_reads_listings_and_a_librarys_writes_are_progress(tmp_path, progress):
    def counted(action):
        progress.clear()
        action()
        return len(progress)

    folder = LocalLocation(tmp_path)
    assert counted(lambda: (folder / "a").write(bytes(8 * MIB))) >= 8
    assert counted(lambda: (folder / "b").upload(tmp_path / "a")) >= 8
    assert counted((folder / "b").read) >= 8
    write_files(tmp_path, {str(number): "" for number in range(20)})
    assert counted(folder.files) >= 20
    with (folder / "staged").staged() as draft:
        progress.clear()
        (draft.path / "weights").write_bytes(bytes(MIB))
        deadline = time.monotonic() + 30
        while not progress:
            assert time.monotonic() < deadline
            time.sleep(0.05)


def test_transfers_behind_a_step_or_in_the_background_are_no_progress(bucket, seams, tmp_path, progress):
    seams.set_internal("upload part bytes", 5 * MIB)
    seams.set_internal("download block bytes", MIB)
    remote = locate(bucket.url, bucket.server.options(), timeout=60, patience=60)

    def progress_of_transfers():
        progress.clear()
        for folder in (remote, LocalLocation(tmp_path)):
            (folder / "file").write(bytes(6 * MIB))
            (folder / "file").read()
            folder.files()
        return len(progress)

    with activity.phase(activity.TRAINING, uses_step_timeout=True):
        assert progress_of_transfers() == 0
        with activity.phase("saving a checkpoint"):
            assert progress_of_transfers() > 0
            with activity.in_background():
                assert progress_of_transfers() == 0


def hold_lock_until(done):
    with host_lock(str(done)):
        done.with_name("holding").touch()
        while not done.exists():
            activity.current().advance(0)
            time.sleep(0.05)


def test_a_download_is_awaited_while_it_advances_and_a_suspended_one_is_named(tmp_path, seams, phases):
    seams.set_internal("host lock seconds", 1.5)
    done = tmp_path / "done"
    with ForkedJob(["--help"], prepare=partial(hold_lock_until, done)) as holder:
        holder.wait_until(done.with_name("holding").exists)
        os.kill(holder.process.pid, signal.SIGSTOP)
        name = f"process {holder.process.pid} on"
        with pytest.raises(RunError, match=f"{name} .* no progress for 1.5 s.* or end it"), host_lock(str(done)):
            pass
        assert name in phases[-1], "so that the watchdog names it too"

        os.kill(holder.process.pid, signal.SIGCONT)
        threading.Timer(3, done.touch).start()
        with host_lock(str(done)):
            assert done.exists()


def test_a_suspended_run_that_holds_the_mirror_stops_no_other(project, seams, caplog):
    seams.set_internal("mirror lock seconds", 0.05)
    write_files(mirror := project.folder / "mirror", {"steadytune-mirror/.lock": ""})
    with (mirror / "steadytune-mirror/.lock").open() as counter:
        fcntl.flock(counter, fcntl.LOCK_EX)
        project.train(f"cache.mirror={mirror}", "train.steps=1")
    assert caplog.text.count("perhaps a suspended one") == 1
    assert (project.output / "checkpoints/step-1").is_dir()


@pytest.fixture
def hub(tmp_path, model, monkeypatch):
    """A hub for the clients in this process."""
    with Hub({"someone/model": model}, tmp_path / "hf") as server:
        settings = {"ENDPOINT": server.url, "HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "hf")}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        yield server


def test_a_hub_that_does_not_answer_is_given_up_or_its_earlier_download_used(hub, seams):
    def open_model():
        return Repository("someone/model", "model.path", first="model_index.json")

    seams.set_internal("hub answer seconds", 0.2)
    hub.answers.clear()
    with pytest.raises(UsageError, match=r"someone/model .* Check the name and the network"):
        open_model()
    hub.answers.set()
    seams.set_internal("hub answer seconds", 30)
    names = open_model().names
    seams.set_internal("hub answer seconds", 0.2)
    hub.answers.clear()
    assert open_model().names == names


def test_a_download_that_cannot_be_stored_names_the_folder(hub, tmp_path):
    (tmp_path / "hf").touch()
    with pytest.raises(RunError, match=f"download of someone/model into {tmp_path}/hf failed .* HF_HOME"):
        Repository("someone/model", "model.path", first="model_index.json")


def test_an_upload_to_the_hub_is_progress_within_a_file(hub, tmp_path, progress):
    write_files(tmp_path, {"export/pipeline/weights": (data := os.urandom(8 * MIB))})
    seen = []
    hub.on_large_file = lambda: seen.append(len(progress))
    push("someone/model", {"pipeline/weights": LocalLocation(tmp_path / "export/pipeline/weights")}, step=1)
    assert hub.uploaded == {"pipeline/weights": data}
    assert seen[1] - seen[0] >= 8
