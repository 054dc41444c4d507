"""What every checkpoint's manifest says about the run as a whole."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from raytrainer._checkpoint.fingerprint import LIMITS, RunFingerprint, fingerprint_of_settings
from raytrainer._core.result import Recovery
from raytrainer._core.settings import Plan, Run
from raytrainer._driver.monitor import Monitor


class RunRecord:
    def __init__(self, name: str, plan: Plan, run: Run, monitor: Monitor) -> None:
        self.name, self._monitor = name, monitor
        self.fingerprint = fingerprint_of_settings(plan, run)
        self.identity = ""
        """Ties all attempts at one run to one MLflow run. It is empty until this driver has claimed the run."""
        self.recoveries: tuple[Recovery, ...] = ()

    def extend_fingerprint(self, entries: RunFingerprint) -> None:
        """The data's entries are known once it is open, and the task's once a worker has built it."""
        self.fingerprint |= entries

    def add_recovery(self, recovery: Recovery) -> None:
        self.recoveries += (recovery,)

    def inherit_recoveries(self, manifest: Mapping[str, Any]) -> None:
        self.recoveries = tuple(Recovery(**each) for each in manifest["recoveries"])

    def inherit_identity(self, manifest: Mapping[str, Any]) -> None:
        self.identity = manifest["identity"]

    def create_identity(self, folder_token: str) -> None:
        """A run that never saved may start over with other settings, and is then another run."""
        settings = json.dumps({k: v for k, v in self.fingerprint.items() if k not in LIMITS}, sort_keys=True)
        self.identity = hashlib.blake2b(f"{folder_token}{settings}".encode(), digest_size=12).hexdigest()

    def for_manifest(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "identity": self.identity,
            "recoveries": [asdict(recovery) for recovery in self.recoveries],
            "facts": self.fingerprint,
            "monitor": asdict(self._monitor),
        }
