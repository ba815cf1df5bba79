"""What each machine runs."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from infra.stack.layout import ADDRESSES, AGENT_PORT, DASHBOARD_PORT, NODES, PORTS, WORKERS
from infra.stack.mounts import HOME, WORK
from infra.stack.settings import Settings

BOOT_LABEL = "stack-boot"
CLUSTER_FILE = f"""\
head_node_type: head
max_workers: {len(WORKERS)}
available_node_types:
  head:
    resources: {{CPU: 0}}
  worker:
    resources: {{CPU: 1}}
    max_workers: {len(WORKERS)}
"""
RAY_VARIABLES = {
    # A dead node refuses at once and is out after five checks. A busy one has ten seconds for each.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "1000",
    "RAY_health_check_timeout_ms": "10000",
    "RAY_health_check_failure_threshold": "5",
    # The rest saves CPU time: nobody reads the metrics, and the nodes share the machine's cores.
    "RAY_enable_metrics_collection": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
    "METRICS_RECORD_INTERVAL_S": "60",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # At Ray's low priority, whatever else runs on this machine would starve the workers.
    "RAY_worker_niceness": "0",
    # Lets the dashboard start on a saturated machine.
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "120",
}


@dataclass
class Service:
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[Path, str] = field(default_factory=dict)
    # Runs before the first start only.
    setup: list[str] = field(default_factory=list)
    # Left by a killed server, and in the way of the next.
    stale: list[Path] = field(default_factory=list)
    # Needed even if it lies under /tmp or the user's home.
    visible: list[Path] = field(default_factory=list)


def describe(name: str, settings: Settings, boot: str) -> Service:
    if name in NODES:
        return _ray(name, settings, boot)
    return {"s3": _s3, "postgres": _postgres, "mlflow": _mlflow}[name](settings)


def _s3(settings: Settings) -> Service:
    weed, config = settings.programs["weed"], HOME / "s3.json"
    identity = {
        "name": "cmi",
        "credentials": [{"accessKey": settings.access_key, "secretKey": settings.secret_key}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    # The master, the filer and the volume server ask for no key, so they stay on loopback.
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.peers=none", "-master.telemetry=false"]
    # Each bucket takes volumes seven at a time. An empty one costs no disk.
    options += [f"-dir={WORK}", "-volume.max=200", "-master.volumeSizeLimitMB=256"]
    options += ["-volume.minFreeSpace=100MiB", "-s3", f"-s3.config={config}", "-s3.port.iceberg=0"]
    options += [f"-s3.ip.bind={ADDRESSES['s3']}", f"-s3.port={PORTS['s3']}"]
    return Service(
        [weed, "server", *options],
        files={config: json.dumps({"identities": [identity]})},
        visible=[Path(weed)],
    )


def _postgres(settings: Settings) -> Service:
    programs, data, password = settings.programs, WORK / "data", HOME / "password"
    access = HOME / "pg_hba.conf"
    # PostgreSQL refuses uid 0, which is what everyone is in the stack's user namespace.
    as_nobody = [programs["unshare"], "--user", "--map-user=65534", "--map-group=65534"]
    setup = [programs["initdb"], f"--pgdata={data}", "--username=mlflow", f"--pwfile={password}"]
    setup += ["--auth=scram-sha-256", "--encoding=UTF8", "--locale=C", "--no-sync"]
    server = [programs["postgres"], "-D", str(data), "-h", ADDRESSES["postgres"]]
    # Without fsync, data still survives a killed server, and it need not survive the machine.
    server += [f"--port={PORTS['postgres']}", "--unix_socket_directories=", "--fsync=off"]
    server += [f"--hba_file={access}"]
    return Service(
        [*as_nobody, *server],
        files={password: settings.database_password, access: "host all all samenet scram-sha-256\n"},
        setup=[*as_nobody, *setup],
        stale=[data / "postmaster.pid"],
        visible=[Path(programs["unshare"]), Path(programs["postgres"]).parents[1]],
    )


def _mlflow(settings: Settings) -> Service:
    address, port = ADDRESSES["mlflow"], PORTS["mlflow"]
    database = f"postgresql+psycopg2://mlflow@{ADDRESSES['postgres']}:{PORTS['postgres']}/postgres"
    options = [f"--host={address}", f"--port={port}", f"--allowed-hosts={address}:{port},mlflow:{port}"]
    options += ["--workers=1", f"--backend-store-uri={database}", "--artifacts-destination=s3://mlflow"]
    return Service(
        [settings.python, "-m", "mlflow", "server", *options],
        {
            **settings.s3_environment(),
            "PGPASSWORD": settings.database_password,
            "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        },
    )


def _ray(name: str, settings: Settings, boot: str) -> Service:
    options = [f"--node-ip-address={ADDRESSES[name]}", f"--labels={BOOT_LABEL}={boot}", "--num-gpus=0"]
    options += [f"--object-store-memory={200 * 2**20}", f"--dashboard-agent-listen-port={AGENT_PORT}"]
    files = {}
    if name == "head":
        options += ["--head", "--num-cpus=0", f"--port={PORTS['head']}", "--no-monitor"]
        options += ["--include-dashboard=true", f"--dashboard-host={ADDRESSES[name]}"]
        options += [f"--dashboard-port={DASHBOARD_PORT}"]
        # Without this file the head probes the clouds' metadata addresses. cmi reads its limits from it.
        files[HOME / "ray_bootstrap_config.yaml"] = CLUSTER_FILE
    else:
        options += ["--num-cpus=1", f"--address={ADDRESSES['head']}:{PORTS['head']}"]
    return Service(
        [settings.python, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats", *options],
        {**settings.client_environment(), **RAY_VARIABLES},
        files,
    )
