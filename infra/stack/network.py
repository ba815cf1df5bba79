"""A bridge on the laptop, and a network namespace on it for each machine."""

import socket
import subprocess
from pathlib import Path

from infra.stack.layout import ADDRESSES, LAPTOP, PREFIX_LENGTH, StackError
from infra.stack.mounts import bind


def namespace_file(folder: Path, name: str) -> Path:
    """Keeps the namespace while its machine is down, so that peers are refused instead of timing out."""
    return folder / f"{name}.net"


def build_network(folder: Path, programs: dict[str, str]) -> None:
    ip = [programs["ip"], "-batch", "-"]
    _run(ip, "link add name bridge0 type bridge", *_bring_up("bridge0", LAPTOP))
    for name, address in ADDRESSES.items():
        file = namespace_file(folder, name)
        file.touch()
        _run([programs["unshare"], f"--net={file}", "true"])
        _run(
            ip,
            f'link add name to-{name} type veth peer name eth0 netns "{file}"',
            f"link set dev to-{name} master bridge0 up",
        )
        _run([programs["nsenter"], f"--net={file}", *ip], *_bring_up("eth0", address))

    # There is no DNS, and gloo listens on the address that the host name resolves to.
    lines = [f"{address} {name}" for name, address in ADDRESSES.items()]
    hosts = folder / "hosts"
    hosts.write_text("\n".join(["127.0.0.1 localhost", *lines, f"{LAPTOP} laptop {socket.gethostname()}\n"]))
    bind(hosts, Path("/etc/hosts"))


def _bring_up(device: str, address: str) -> list[str]:
    return [
        "link set dev lo up",
        f"address add {address}/{PREFIX_LENGTH} dev {device}",
        f"link set dev {device} up",
    ]


def _run(command: list[str], *lines: str) -> None:
    result = subprocess.run(command, input="\n".join([*lines, ""]), capture_output=True, text=True)
    if result.returncode:
        raise StackError(f"cannot build the network: {' '.join(command)}: {result.stderr.strip()}")
