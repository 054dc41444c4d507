"""A job that a test submits to a Ray cluster."""

import os
import secrets

import requests

from support.processes import Child, program, wait_until


class Submitted:
    """A job, sent by the `ray job submit` command, which goes on to follow its log."""

    def __init__(self, nodes, folder, *entrypoint, flags=("--working-dir=.",)):
        self.id = secrets.token_hex(4)
        command = [
            program("ray"),
            "job",
            "submit",
            f"--address={nodes.dashboard}",
            f"--submission-id={self.id}",
        ]
        env = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        self.child = Child(
            [*command, *flags, "--", *entrypoint], nodes.head.log.with_name(self.id), cwd=folder, env=env
        )
        self._url = f"{nodes.dashboard}/api/jobs/{self.id}"
        self._headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
        nodes._children.append(self.child)
        self._logs = nodes.head.log.parent / "session_latest" / "logs" / f"job-driver-{self.id}.log"
        self.child.logs.append(self._logs)

    @property
    def log(self):
        """From the head's disk: the command gets it later, and not at all from a head that is going."""
        return self._logs.read_text() if self._logs.exists() else ""

    def wait_for(self, text):
        wait_until(lambda: text in self.log or self.child.process.poll() is not None, repr(text))
        assert text in self.log, self.child.output

    def stop(self):
        requests.post(f"{self._url}/stop", headers=self._headers, timeout=60).raise_for_status()

    def outcome(self):
        """The job's status, and its driver's exit status."""
        self.child.process.wait(400)
        info = requests.get(self._url, headers=self._headers, timeout=60).json()
        return info["status"], info["driver_exit_code"]
