"""Real S3 and MLflow servers, on loopback."""

import os
import secrets
import shutil
import urllib.request
from contextlib import suppress

from pyarrow import fs

from support.processes import Child, free_port, free_ports, program, wait_until
from support.requirements import require


class S3Server:
    """SeaweedFS with one bucket. `env` is all that a client needs."""

    def __init__(self, folder):
        require(shutil.which("weed"), "SeaweedFS's weed on the PATH")
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.endpoint = f"127.0.0.1:{ports['s3.port']}"
        self.key, self.secret = secrets.token_hex(10), secrets.token_hex(20)
        self.env = {
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": f"http://{self.endpoint}",
        }
        command = ["weed", "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
        command += [f"-{name}={port}" for name, port in ports.items()]
        self.child = Child(command, folder / "log", cwd=folder, env=os.environ | self.env)
        self.files = fs.S3FileSystem(
            access_key=self.key,
            secret_key=self.secret,
            region="us-east-1",
            endpoint_override=self.env["AWS_ENDPOINT_URL"],
            allow_bucket_creation=True,
        )

    def await_bucket(self):
        def made():
            with suppress(OSError):
                return self.files.create_dir("bucket") or True

        wait_until(made, "the S3 server")

    def contents(self, prefix):
        found = self.files.get_file_info(fs.FileSelector(f"bucket/{prefix}", recursive=True))
        return {each.path: self.files.open_input_file(each.path).read() for each in found if each.is_file}


class MlflowServer:
    """With proxied artifacts. `flags` replace the default ones, in which {folder} is its own."""

    FLAGS = (
        "--workers=1",
        "--backend-store-uri=sqlite:///{folder}/db",
        "--artifacts-destination={folder}/files",
    )

    def __init__(self, folder, flags=FLAGS):
        self.port, self.folder, self.child = free_port(), folder, None
        self.uri = f"http://127.0.0.1:{self.port}"
        self._flags = [flag.format(folder=folder) for flag in flags]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.child.kill()

    def start(self):
        command = [program("mlflow"), "server", *self._flags, "--host=127.0.0.1", f"--port={self.port}"]
        env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        self.child = Child(command, self.folder / "log", cwd=self.folder, env=env)
        wait_until(self._answers, "the MLflow server")

    def _answers(self):
        with suppress(OSError), urllib.request.urlopen(f"{self.uri}/health", timeout=5):
            return True
