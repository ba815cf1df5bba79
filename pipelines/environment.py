"""Variables that keep Ray, MLflow, Hugging Face and ONNX Runtime quiet and on this machine."""

import os
import secrets
import signal
from urllib.parse import urlsplit

DEFAULT_STORE = ".cmi"
# How long a command that is told to stop waits for its checkpoints. A spot notice gives 120.
SAVING_SECONDS = 100
# Set for a job, so that a command that is started again continues its own --no-cache work.
COMMAND_ID_VARIABLE = "CMI_COMMAND_ID"
DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the folder and build the environment again.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # A draining node is handled in pipelines.pausing, with a checkpoint. Ray Train would only restart.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Relative paths and URIs mean the same in a worker, and Ctrl-C is ours to handle.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_VERBOSITY": "error",
    "ORT_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_RECORD_ENV_VARS_IN_MODEL_LOGGING": "false",
    "MLFLOW_UV_AUTO_DETECT": "false",
    # A call outlasts four minutes without its server, and S3's about half a minute.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "8",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "AWS_RETRY_MODE": "standard",
    "AWS_MAX_ATTEMPTS": "8",
}
_TRAVELLING = (
    *("CMI_STORE", "CMI_CACHE_GB", "MLFLOW_TRACKING_URI"),
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
)


def cluster_address() -> str | None:
    """The Ray cluster that the user named, if any."""
    address = os.environ.get("RAY_ADDRESS")
    return address if address and address != "local" else None


def in_job() -> bool:
    """Whether Ray's Jobs API started this process."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def get_stop_signals() -> list[signal.Signals]:
    """SIGTERM, and the SIGHUP of a closed terminal unless `nohup` has it ignored."""
    is_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM] if is_ignored else [signal.SIGTERM, signal.SIGHUP]


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")


def travelling_variables() -> dict[str, str]:
    """What a cluster's processes take from this one. Ray shows these to all, so none holds a secret."""
    variables = {name: os.environ.get(name, value) for name, value in DEFAULTS.items()}
    for name in _TRAVELLING:
        if (value := os.environ.get(name)) and not stays_here(value):
            variables[name] = value
    return variables


def stays_here(value: str) -> bool:
    """True of a URL that may hold a secret, or that leads into a tunnel from this machine."""
    return "://" in value and ("@" in value or "?" in value or is_loopback(urlsplit(value).hostname or ""))


def quieten() -> None:
    """Call before importing Ray or MLflow, which read some of these on import."""
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)


def confine_ray() -> None:
    """Call before importing Ray, in a process that may start one of its own."""
    if not cluster_address():
        # Despite its name, this is what makes Ray bind to loopback, on Linux too.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        # Other users of this machine can reach loopback. Ray's own token would be a file in the home.
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
