"""Run as `python -m pipelines.spot` on an EC2 worker, to turn its spot notice into a drained Ray node.

Trainings on a draining node write a checkpoint and move. No cmi command starts this by itself.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

_POLL_SECONDS = 2
_NOTICE_SECONDS = 120


def has_notice(endpoint: str) -> bool:
    opener = build_opener(ProxyHandler({}))
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    try:
        with opener.open(
            Request(f"{endpoint}/latest/api/token", None, lifetime, method="PUT"), timeout=2
        ) as got:
            token = {"X-aws-ec2-metadata-token": got.read().decode()}
        # This is a 404 until there is a notice.
        opener.open(
            Request(f"{endpoint}/latest/meta-data/spot/instance-action", None, token), timeout=2
        ).close()
    except OSError:
        return False
    return True


def main() -> None:
    endpoint = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://169.254.169.254").rstrip("/")
    drain = [
        *(str(Path(sys.executable).with_name("ray")), "drain-node", "--address", "auto"),
        *("--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "spot notice"),
        *("--deadline-remaining-seconds", str(_NOTICE_SECONDS)),
    ]
    while not has_notice(endpoint) or subprocess.run(drain).returncode != 0:
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    main()
