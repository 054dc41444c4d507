"""Data and checkpoints on a real S3 server."""

import contextlib
import shutil
import socket

import pytest
from pyarrow import fs

import raytrainer as rt
from raytrainer._cluster import catalogs
from support.files import FLAT, WRITERS, write_images
from support.plain import assert_same_run
from support.pool import split_settings
from support.processes import Child, wait_until
from support.tasks import Mlp, table

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed on the PATH")


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A function that copies a folder into a bucket, and gives the URI of a path in it."""
    folder, ports = tmp_path_factory.mktemp("s3"), {}
    with contextlib.ExitStack() as held:  # all at once, so that they differ
        for name in [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]:
            ports[name] = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
    command = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
    command += [f"-{name}={port}" for name, port in ports.items()]
    query = f"?scheme=http&endpoint_override=127.0.0.1:{ports['s3.port']}&region=us-east-1&allow_bucket_creation=true"

    def has_bucket():
        with contextlib.suppress(OSError):
            return fs.FileSystem.from_uri(f"s3://bucket{query}")[0].create_dir("bucket") or True

    def upload(local, path=""):
        store, _ = fs.FileSystem.from_uri(f"s3://bucket{query}")
        for file in (file for file in local.rglob("*") if file.is_file()):
            with store.open_output_stream(
                f"bucket/{local.name}/{file.relative_to(local)}", compression=None
            ) as out:
                out.write(file.read_bytes())
        return f"s3://bucket/{local.name}/{path}{query}"

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "ACCESS_KEY_ID": "key",
            "SECRET_ACCESS_KEY": "secret",
            "EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        with Child(command, folder / "log", cwd=folder):
            wait_until(has_bucket, "the S3 server")
            yield upload


@pytest.mark.parametrize("extension", WRITERS)
def test_each_format_is_read_by_folder_pattern_and_list(s3, tmp_path, extension):
    rows = FLAT.select(["text"]) if extension == "txt" else FLAT
    WRITERS[extension](rows[:7], tmp_path / f"a.{extension}")
    WRITERS[extension](rows[7:], tmp_path / f"b.{extension}")
    (tmp_path / "_SUCCESS").touch()
    for paths in (
        s3(tmp_path),
        s3(tmp_path, f"*.{extension}"),
        [s3(tmp_path, f"{n}.{extension}") for n in "ab"],
    ):
        assert rt.Files(paths).read().equals(rows)


def test_images_are_read_by_class(s3, tmp_path):
    rows = write_images(tmp_path)
    assert rt.Files(s3(tmp_path)).read().to_pydict() == rows.to_pydict()


def test_two_workers_stream_from_s3_and_resume_a_run_begun_on_local_files(s3, tmp_path, monkeypatch):
    (data := tmp_path / "data").mkdir()
    WRITERS["parquet"](table(300), data / "rows.parquet")

    def fit(train, **settings):
        chosen = {"shuffle": True, "shuffle_window": 128, "batch_size": 60, **settings}
        return rt.fit(Mlp, train, **split_settings(s3(data, "_runs"), chosen))

    fit(data, epochs=1, name="run")
    monkeypatch.setattr(catalogs.RayHost, "room", 0)
    assert_same_run(fit(s3(data), name="run", workers=2), fit(data), Mlp)
