"""The first process of a service or node. When it ends, the kernel kills the rest of that machine."""

import os
import shlex
import socket
import subprocess
import sys
from pathlib import Path

from infra.stack.control import ENVIRONMENT_FILE, Stack
from infra.stack.layout import CHECKOUT
from infra.stack.mounts import HOME, WORK, isolate
from infra.stack.processes import reap_until
from infra.stack.programs import python_folders
from infra.stack.services import describe


def main(stack: Stack, name: str, boot: str) -> int:
    service = describe(name, stack.settings, boot)
    environment = {**stack.settings.machine_environment(), **service.environment}
    socket.sethostname(name)

    # /run has the sockets of the host's daemons, some of which would look names up for us.
    hidden = [Path(stack.settings.user_home), Path("/run"), Path("/var/tmp")]
    private = stack.path(name, "/tmp")
    private.mkdir(parents=True, exist_ok=True)
    isolate(private, hidden, [CHECKOUT, *python_folders(), *service.visible], stack.folder)
    HOME.mkdir(exist_ok=True)
    WORK.mkdir(exist_ok=True)
    os.chdir(WORK)

    exports = "".join(f"export {key}={shlex.quote(value)}\n" for key, value in environment.items())
    for file, text in {**service.files, ENVIRONMENT_FILE: exports}.items():
        file.write_text(text)
    for file in service.stale:
        file.unlink(missing_ok=True)
    done = HOME / ".set-up"
    if service.setup and not done.exists():
        if status := subprocess.run(service.setup, env=environment).returncode:
            return status
        done.touch()
    return reap_until(subprocess.Popen(service.command, env=environment))


if __name__ == "__main__":
    sys.exit(main(Stack(Path(sys.argv[1])), sys.argv[2], sys.argv[3]))
