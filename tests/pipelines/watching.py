"""Watches a command's use of the network, in a namespace of its own that leads nowhere."""

import ipaddress
import re
import shutil
import subprocess
from functools import cache

OUTWARD = "192.0.2.2"
# With an outward address and a default route, programs behave as they do on a real machine.
_SET_UP = (
    "ip link set lo up && ip link add out type veth peer name end && ip link set end up && "
    f'ip addr add {OUTWARD}/24 dev out && ip link set out up && ip route add default dev out && exec "$@"'
)
_ADDRESS = re.compile(r'inet_addr\("([^"]+)"\)|inet_pton\(AF_INET6, "([^"]+)"')
_LISTENER = re.compile(r"listen\(\d+<TCP(?:v6)?:\[\[?(.+?)\]?:\d+\]>")


def watched(log):
    strace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-yy",
        "-s0",
        "-e",
        "trace=connect,listen,sendto,sendmmsg",
        "-o",
        log,
    ]
    return ["unshare", "--net", "--map-root-user", "sh", "-c", _SET_UP, "sh", *strace]


@cache
def can_watch():
    tools = all(map(shutil.which, ("unshare", "ip", "strace")))
    return tools and subprocess.run([*watched("/dev/null"), "true"], capture_output=True).returncode == 0


def _beyond_loopback(addresses):
    parsed = map(ipaddress.ip_address, addresses)
    return {str(one) for one in parsed if not (getattr(one, "ipv4_mapped", None) or one).is_loopback}


def contacts(log):
    """Addresses beyond loopback that were connected or sent to."""
    return _beyond_loopback(v4 or v6 for v4, v6 in _ADDRESS.findall(log.read_text()))


def listeners(log):
    """How many TCP sockets listened, and the addresses of those beyond loopback."""
    calls = log.read_text()
    found = _LISTENER.findall(calls)
    assert len(found) == len(re.findall(r"listen\(\d+<TCP", calls))
    return len(found), _beyond_loopback(found)
