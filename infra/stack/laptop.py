"""The stack's first process: starts the machines, then the user's command. Everything ends with it."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from infra.stack.control import Stack
from infra.stack.layout import JOBS_URL, MLFLOW_URL, NAMES, S3_URL, StackError
from infra.stack.network import build_network
from infra.stack.processes import reap_until

HINTS = f"""\
The stack is up. Only this shell can reach it, and nothing in it can reach the outside.
  S3        {S3_URL}   buckets cmi and mlflow
  MLflow    {MLFLOW_URL}
  Ray jobs  {JOBS_URL}   try: ray job submit -- hostname
  Logs      $CMI_STACK/NAME.log
  Faults    python -m infra.stack stop NAME, then start NAME
  Names     {", ".join(NAMES)}
If your shell's start-up files put another Python first: PATH={Path(sys.executable).parent}:$PATH
`exit` ends the stack and deletes its data."""


def main(stack: Stack, directory: str, command: list[str]) -> int:
    # The first process of a pid namespace gets only the signals that it handles.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if not command:
        print("Starting the stack...", file=sys.stderr)
    build_network(stack.folder, stack.settings.programs)
    stack.start_all()
    if not command:
        print(HINTS, file=sys.stderr)
        command = [os.environ.get("SHELL") or "/bin/sh"]
    # Ctrl-C is now the command's business. SIG_IGN would be inherited by it.
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        child = subprocess.Popen(command, cwd=directory)
    except OSError as error:
        print(f"stack: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    return reap_until(child)


if __name__ == "__main__":
    try:
        sys.exit(main(Stack(Path(sys.argv[1])), sys.argv[2], sys.argv[3:]))
    except (StackError, OSError) as error:
        sys.exit(f"stack: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
