"""A process that has opened S3 exits. No request is made, so no server is needed."""

import os
import sys

import pytest

from support.processes import Child, free_port

ROLE = "arn:aws:iam::123456789012:role/trainer"
SCRIPT = "from raytrainer._core.storage import Location; kept = Location.parse('s3://bucket/runs')"


@pytest.mark.parametrize("source", ["environment", "profile"])
def test_a_web_identity_does_not_block_the_exit(source, tmp_path):
    token, config = tmp_path / "token", tmp_path / "config"
    token.write_text("token")
    config.write_text(f"[default]\nrole_arn = {ROLE}\nweb_identity_token_file = {token}\n")
    identity = {
        "environment": {"AWS_ROLE_ARN": ROLE, "AWS_WEB_IDENTITY_TOKEN_FILE": str(token)},
        "profile": {"AWS_CONFIG_FILE": str(config)},
    }
    env = os.environ | identity[source]
    # With keys, nobody asks for the role's credentials.
    env |= {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret", "AWS_DEFAULT_REGION": "us-east-1"}
    env |= dict.fromkeys(["AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_STS"], f"http://127.0.0.1:{free_port()}")
    with Child([sys.executable, "-c", SCRIPT], tmp_path / "output", env=env) as script:
        assert (script.process.wait(30), script.output) == (0, "")
