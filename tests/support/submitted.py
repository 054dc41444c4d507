"""A job that a test submits to a Ray cluster."""

import os
import re
import secrets

import requests

from support.processes import Child, program, wait_until

_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")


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
        # Not `read_text`, which would turn carriage returns into newlines.
        return self._logs.read_bytes().decode(errors="replace") if self._logs.exists() else ""

    def wait_for(self, pattern):
        """Until the log matches this regular expression. Fails at once if the job ends without that."""

        def found():
            return re.search(pattern, self.log, re.DOTALL)

        wait_until(lambda: found() or self.child.process.poll() is not None, repr(pattern))
        assert found(), self.child.output

    def stop(self):
        requests.post(f"{self._url}/stop", headers=self._headers, timeout=60).raise_for_status()

    def outcome(self):
        """The job's status, and its driver's exit status. The command returns about 5 s after they are known."""
        info = wait_until(self._info_if_ended, "the job to end", seconds=150, every=0.25)
        return info["status"], info["driver_exit_code"]

    def _info_if_ended(self):
        returned = self.child.process.poll() is not None
        response = requests.get(self._url, headers=self._headers, timeout=60)
        if response.ok and response.json()["status"] in _ENDED:
            return response.json()
        assert not returned, self.child.output
        return None
