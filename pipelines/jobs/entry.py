"""A job's first process. It runs the command, and again if that is killed, as for lack of memory."""

import os
import signal
import subprocess
import sys
import threading
import uuid

from pipelines.environment import COMMAND_ID_VARIABLE

# Ray merges a job's two streams. This, the record separator, starts each line of standard output.
RESULT_MARK = "\x1e"
MOST_STARTS = 3


def main() -> int:
    stopping = threading.Event()
    # Ray stops a job with SIGTERM to each of its processes, so the command has had its own.
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    os.environ[COMMAND_ID_VARIABLE] = uuid.uuid4().hex
    for start in range(MOST_STARTS):
        if start:
            print("The command was killed, and starts again from where it was.", flush=True)
        done = subprocess.run([sys.executable, "-m", "pipelines.cli", *sys.argv[1:]], stdout=subprocess.PIPE)
        if done.returncode >= 0 or stopping.is_set():
            break
    sys.stdout.buffer.writelines(
        RESULT_MARK.encode() + line for line in done.stdout.splitlines(keepends=True)
    )
    return done.returncode if done.returncode >= 0 else 128 - done.returncode


if __name__ == "__main__":
    sys.exit(main())
