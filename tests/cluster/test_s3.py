import http.client
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
import numpy as np
import pytest
from torch.utils.data import DataLoader

from cmi.data.discover import discover
from cmi.data.shards import ShardReader
from cmi.data.survey import survey
from cmi.errors import UserError
from cmi.files import copy_file, file_sizes, signatures, writable
from infra.stack.layout import ADDRESSES, PORTS
from pipelines import locks, node_cache, s3
from pipelines.locations import locate
from pipelines.store import CacheKey, Store
from tests.support import tiny_config, write_sample

SHARD = "train-00000.tar"


class Unreliable(BaseHTTPRequestHandler):
    """Passes requests on to S3, spoiling each of those for a shard as the next of `faults` says."""

    def do_GET(self):
        for_shard = self.path.endswith(".tar") and self.command == "GET"
        fault = self.server.faults.pop(0) if for_shard and self.server.faults else None
        self.server.requests += [self.headers["Range"]] * for_shard
        upstream = http.client.HTTPConnection(ADDRESSES["s3"], PORTS["s3"])
        upstream.request(self.command, self.path, headers=dict(self.headers))
        answer = upstream.getresponse()
        body = answer.read()
        if fault == "error":
            return self.send_error(503)
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            self.send_header(name, value)
        self.send_header("Connection", "close")
        self.end_headers()
        spoilt = {"cut": body[: len(body) // 2], "flip": bytes(byte ^ 1 for byte in body), "stall": b""}
        self.wfile.write(spoilt.get(fault, body))
        time.sleep(2 * (fault == "stall"))

    do_HEAD = do_GET


@pytest.fixture
def remote_shards(shards, bucket):
    for name in file_sizes(shards):
        copy_file(shards / name, bucket / name)
    return bucket


@pytest.fixture
def proxy(remote_shards, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Unreliable) as server:
        server.faults, server.requests = [], []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "2")
        monkeypatch.setitem(s3._PATIENT._user_provided_options, "read_timeout", 1)
        s3._client_of.cache_clear()
        yield server
        server.shutdown()
    s3._client_of.cache_clear()


def photos(folder, split="train"):
    reader = ShardReader(folder, split)
    return np.stack([reader[index].rgb for index in range(len(reader))])


def test_a_listing_of_over_a_thousand_objects_is_whole(data):
    assert len(list(data.files())) == 3 * 342
    assert {found.name: len(found.samples) for found in discover(data).sets} == {"train": 330, "first": 12}


def test_a_folder_on_s3_gives_what_it_gives_on_a_disk(bucket, tmp_path):
    local = tmp_path / "data"
    for seed, name in enumerate(["a b", "ü+ß", "v1.2", "50%", "x&y=#?"]):
        write_sample(local, [f"train/{role}/{name}.png" for role in ("RGB", "depth", "GT")], seed)
    for litter in (
        "train/RGB/._a b.png",
        "train/GT/Thumbs.db",
        "__MACOSX/RGB/a.png",
        "maps/.cmi-output",
        "maps/a.png",
    ):
        (local / litter).parent.mkdir(parents=True, exist_ok=True)
        (local / litter).write_bytes(b"junk")
    for path in filter(os.path.isfile, local.rglob("*")):
        copy_file(path, bucket / "data" / str(path.relative_to(local)))
    (bucket / "data/train/RGB/").write_bytes(b"")
    (bucket / "data-old/train/RGB/other.png").write_bytes(b"in a folder with a longer name")

    for root, out in ((local, tmp_path / "shards"), (bucket / "data", bucket / "shards")):
        problems = survey(discover(root), tiny_config().data, out).problems
        assert [(problem.path, problem.kind) for problem in problems] == [("maps", "unused")]
    assert len(file_sizes(tmp_path / "shards")) > 1
    for name in file_sizes(tmp_path / "shards"):
        assert (bucket / "shards" / name).read_bytes() == (tmp_path / "shards" / name).read_bytes()


def test_a_replaced_object_has_another_signature(bucket):
    def signature(contents):
        (bucket / "file").write_bytes(contents)
        return list(signatures(bucket, ["file"]))

    assert signature(b"one") == signature(b"one") != signature(b"two")


def test_forked_loaders_fetch_a_shard_once_between_them(proxy, remote_shards, shards):
    reader = ShardReader(remote_shards, "train")
    loaded = DataLoader(reader, None, num_workers=2, collate_fn=lambda example: example.rgb, timeout=60)
    assert np.array_equal(list(loaded), photos(shards))
    assert np.array_equal(photos(remote_shards), photos(shards))
    assert len(proxy.requests) == 1


@pytest.mark.parametrize("gigabytes", ["1", "0"])
@pytest.mark.parametrize("fault", ["error", "cut", "flip", "stall"])
def test_a_passing_fault_is_retried(fault, gigabytes, proxy, remote_shards, shards, monkeypatch):
    monkeypatch.setenv("CMI_CACHE_GB", gigabytes)
    proxy.faults += [fault]
    assert np.array_equal(ShardReader(remote_shards, "train")[3].rgb, photos(shards)[3])
    assert len(proxy.requests) == 2


@pytest.mark.parametrize("gigabytes", ["1", "0"])
@pytest.mark.parametrize("fault", ["error", "cut", "flip"])
def test_a_lasting_fault_names_the_shard(fault, gigabytes, proxy, remote_shards, tmp_path, monkeypatch):
    monkeypatch.setenv("CMI_CACHE_GB", gigabytes)
    proxy.faults += [fault] * 100
    with pytest.raises((UserError, ConnectionError), match=SHARD):
        ShardReader(remote_shards, "train")[3]
    assert list(tmp_path.glob("cache/shards/*.*")) == []


def test_a_damaged_copy_is_fetched_again_and_a_damaged_shard_is_named(remote_shards, shards, tmp_path):
    photos(remote_shards)
    [copy] = tmp_path.glob("cache/shards/*.tar")
    copy.write_bytes(bytes(copy.stat().st_size))
    assert np.array_equal(photos(remote_shards), photos(shards))
    copy.unlink()
    (remote_shards / SHARD).write_bytes((shards / SHARD).read_bytes()[:-1] + b"!")
    with pytest.raises(UserError, match=f"{SHARD} is damaged"):
        photos(remote_shards)


def test_a_full_cache_keeps_what_is_in_use_and_evicts_what_is_not(
    remote_shards, shards, tmp_path, monkeypatch
):
    def kept():
        return [path.read_bytes() for path in tmp_path.glob("cache/shards/*.*")]

    monkeypatch.setenv("CMI_CACHE_GB", str(((shards / SHARD).stat().st_size + 1) / 1e9))
    photos(remote_shards)
    assert np.array_equal(photos(remote_shards, "validation"), photos(shards, "validation"))
    assert kept() == [(shards / SHARD).read_bytes()]
    monkeypatch.setattr(node_cache, "IN_USE_SECONDS", 0)
    photos(remote_shards, "validation")
    assert kept() == [(shards / "validation-00000.tar").read_bytes()]


def test_a_lease_admits_one_at_a_time_and_is_renewed(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2)
    (bucket / "count").write_bytes(b"0")

    def add(number):
        with locks.locked(bucket / "lock"):
            count = int((bucket / "count").read_bytes())
            time.sleep(4 if count == 0 else 0)
            (bucket / "count").write_bytes(b"%d" % (count + 1))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(add, range(9)))
    assert (bucket / "count").read_bytes() == b"9"


def test_a_holder_whose_lease_was_taken_stops(bucket, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    stopped = threading.Event()
    before = signal.signal(signal.SIGTERM, lambda *_: stopped.set())
    with locks.locked(bucket / "lock"):
        (bucket / "lock").write_bytes(b"held by another")
        assert stopped.wait(20)
    signal.signal(signal.SIGTERM, before)
    assert (bucket / "lock").read_bytes() == b"held by another"


KILLED_IN_AN_UPLOAD = """
import os, sys
from cmi.files import whole_file
from pipelines import s3
from pipelines.store import CacheKey, Store

def die(**_):
    os.kill(os.getpid(), 9)

def work(folder):
    (folder / "first").write_bytes(b"whole")
    s3._client().meta.events.register("before-call.s3.CompleteMultipartUpload", die)
    with whole_file(folder / "second") as partial:
        partial.write_bytes(bytes(9 << 20))

Store(sys.argv[1]).stage("stage", CacheKey("inputs", "code"), work)
"""


def test_a_stage_killed_in_an_upload_is_done_again_and_its_parts_are_freed(bucket, tmp_path, monkeypatch):
    def uploads():
        return boto3.client("s3").list_multipart_uploads(Bucket="cmi", Prefix=bucket.key).get("Uploads", [])

    killed = subprocess.run(
        [sys.executable, "-c", KILLED_IN_AN_UPLOAD, str(bucket)], env=os.environ | {"TMPDIR": str(tmp_path)}
    )
    assert (killed.returncode, len(uploads())) == (-9, 1)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    record = Store(str(bucket)).stage("stage", CacheKey("inputs", "code"), file_sizes)
    assert (record.cached, record.result, uploads()) == (False, {"first": 5}, [])


def test_of_two_identical_commands_one_does_the_work(bucket):
    def work(folder):
        with writable(folder) as local:
            (local / "out").write_text("whole")
        time.sleep(0.3)

    with ThreadPoolExecutor(2) as pool:
        records = list(pool.map(lambda _: Store(str(bucket)).stage("stage", "a", work), range(2)))
    assert sorted(record.cached for record in records) == [False, True]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "Check the AWS credentials"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "needs credentials"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "cannot be reached"),
    ],
)
def test_a_bucket_that_cannot_be_used_is_refused(variables, message, monkeypatch, request):
    request.addfinalizer(s3._client_of.cache_clear)
    s3._client_of.cache_clear()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises((UserError, ConnectionError), match=message):
        locate("s3://cmi/store")
