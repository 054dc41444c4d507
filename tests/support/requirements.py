import os

import pytest


def require(found, what):
    """Skips for a missing tool, data set or privilege. CI provides them all, so there it fails instead."""
    if not found:
        (pytest.fail if os.environ.get("RAYTRAINER_TEST_ALL") else pytest.skip)(f"needs {what}")
