import json
import re
from contextlib import suppress

import psutil

from cmi.files import file_sizes
from pipelines.locations import locate
from tests.support import finish, start, tiny_options, wait_for

DATA = "s3://cmi/data"
STEPS = 80


def store_of(name):
    return locate(f"s3://cmi/stores/{name}")


def training_options(name, *settings):
    """The same training for every name, in a store and an experiment of its own."""
    config = tiny_options("train.epochs=9", f"train.max_steps={STEPS}", *settings)
    return ["--data", DATA, "--store", store_of(name), "--name", name, "--workers", 2, *config]


def stored(name, ending):
    [path] = (path for path in file_sizes(store_of(name)) if path.endswith(ending))
    return (store_of(name) / path).read_bytes()


def processes(stack, node, word):
    found = []
    for process in stack.processes(node):
        with suppress(psutil.Error):
            found += [process] * (word in " ".join(process.cmdline()))
    return found


class Submitted:
    """`cmi submit --json`, still running."""

    def __init__(self, log, *arguments, **variables):
        self._log = log
        with log.open("w") as file:
            self.process = start("submit", "--json", "--", *arguments, stderr=file, **variables)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def name(self):
        return re.search(r"Submitted (\S+)\.", self.log)[1]

    def wait_for(self, condition):
        try:
            wait_for(condition, self.process)
        except AssertionError:
            raise AssertionError(self.log) from None

    def wait_for_line(self, text, times=1):
        self.wait_for(lambda: self.log.count(text) >= times)

    def workers(self, stack, node):
        return processes(stack, node, "RayTrainWorker")

    def answer(self):
        done = finish(self.process)
        answer = json.loads(done.stdout)
        assert answer.get("exit_code", 1) == done.returncode
        return answer
