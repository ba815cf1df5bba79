"""What is decided once for a stack, and the environments that follow from it."""

import json
import os
import secrets
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

from infra.stack.layout import JOBS_URL, MLFLOW_URL, REGION, S3_URL
from infra.stack.mounts import HOME
from infra.stack.programs import SYSTEM_PATH
from pipelines.environment import DEFAULTS


def _secret() -> str:
    return secrets.token_hex(20)


@dataclass(frozen=True, repr=False)
class Settings:
    programs: dict[str, str]
    python: str = sys.executable
    user_home: str = field(default_factory=lambda: os.path.expanduser("~"))
    access_key: str = field(default_factory=_secret)
    secret_key: str = field(default_factory=_secret)
    database_password: str = field(default_factory=_secret)
    ray_token: str = field(default_factory=_secret)

    @classmethod
    def load(cls, folder: Path) -> "Settings":
        return cls(**json.loads((folder / "settings.json").read_text()))

    def save(self, folder: Path) -> None:
        (folder / "settings.json").write_text(json.dumps(asdict(self)))

    def machine_environment(self) -> dict[str, str]:
        return {
            **DEFAULTS,
            "PATH": f"{Path(self.python).parent}:{SYSTEM_PATH}",
            "HOME": str(HOME),
            "LANG": "C.UTF-8",
            "HF_HUB_OFFLINE": "1",
        }

    def s3_environment(self) -> dict[str, str]:
        return {
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
            "AWS_ENDPOINT_URL": S3_URL,
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def client_environment(self) -> dict[str, str]:
        """How the laptop and the nodes reach the services."""
        return {
            **self.s3_environment(),
            "MLFLOW_TRACKING_URI": MLFLOW_URL,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": self.ray_token,
        }

    def laptop_environment(self, folder: Path) -> dict[str, str]:
        """The caller's variables, less those that describe a real account, cluster or proxy."""
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("AWS_", "MLFLOW_", "RAY_")) and not name.lower().endswith("_proxy")
        }
        return {
            **DEFAULTS,
            **kept,
            **self.client_environment(),
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "CMI_STACK": str(folder),
            "CMI_STORE": "s3://cmi/store",
            "RAY_API_SERVER_ADDRESS": JOBS_URL,
            "PATH": f"{Path(self.python).parent}:{kept.get('PATH', SYSTEM_PATH)}",
        }
