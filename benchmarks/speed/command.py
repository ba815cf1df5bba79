"""`cmi train --recipe quick` from its start to its end, against that recipe's bare step."""

import json
import statistics
from pathlib import Path

from benchmarks.speed.bench import Bench, Row, in_a_new_process, seconds
from benchmarks.speed.training import measure_ours
from cmi.recipes import load_config

COUNT = 1000


def train_whole(bench: Bench) -> Row:
    config, data, found = load_config("quick"), bench.linked(COUNT), {}
    options = "--recipe", "quick", "--set", "data.duplicates=keep"
    bench.cmi("shard", data, *options)
    took = seconds(lambda: found.update(bench.cmi("train", "--data", data, "--workers", 1, *options)))
    history = json.loads(Path(found["model"]).with_name("summary.json").read_text())["history"]
    loop, waiting, saving = (
        [point[name] for _, point in history]
        for name in ("images_per_second", "data_wait_share", "checkpoint_share")
    )
    bare = in_a_new_process(measure_ours, "quick", (), bench.shards(config.data.size), bench.device, 15)[
        "rate"
    ]
    return {
        "ours": history[-1][0] * config.train.batch_size / took,
        "baseline": bare,
        "note": f"{took:.0f} s; between validations {statistics.median(loop) / bare:.0%}, "
        f"data {statistics.fmean(waiting):.1%}, checkpoints {saving[-1]:.1%}",
    }
