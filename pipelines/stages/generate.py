"""The demo's data."""

from cmi.config import Task
from cmi.data.demo import SETS, write_demo
from cmi.files import writable
from cmi.remote import AnyPath
from pipelines.store import Record, Store


def generate(store: Store, task: Task) -> Record:
    """The record's folder holds a data folder named `data`."""

    def work(folder: AnyPath) -> None:
        with writable(folder / "data") as data:
            write_demo(data, task)

    return store.stage("generate", SETS if task == "full" else [SETS, task], work, outputs="data")
