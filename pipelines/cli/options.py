"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

DataFolder = Annotated[
    str,
    Argument(
        metavar="DIR", help="A directory, archive (.zip, .tar) or path list (.csv, .parquet), local or s3://."
    ),
]
TrainingData = Annotated[
    str | None,
    Option(
        "--data",
        metavar="DIR",
        help="A directory, archive (.zip, .tar) or path list (.csv, .parquet), local or s3://. "
        "Default: generated scenes.",
    ),
]
Store = Annotated[
    str,
    Option(
        "--store", envvar="CMI_STORE", metavar="PATH_OR_URL", help="Where shards, checkpoints and runs go."
    ),
]
Recipe = Annotated[
    str | None,
    Option(
        "--recipe",
        metavar="NAME_OR_YAML",
        help="best, paper, quick, demo or a file. Default: best with a GPU, else quick; demo for scenes.",
    ),
]
Settings = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting, such as train.epochs=10.")
]
Roles = Annotated[
    list[str] | None,
    Option("--role", metavar="DIR=ROLE", help="Give a directory's role, such as rgb, depth, mask or ignore."),
]
Workers = Annotated[
    int | None, Option(min=1, help="Processes for one job. Default: one for each GPU in use, or one.")
]
Gpus = Annotated[
    int | None, Option(min=0, help="GPUs to use, 0 for none. Default: as many as the work fills.")
]
Name = Annotated[
    str | None,
    Option(help="The MLflow experiment and model. Default: cminet or rgb-nir, with -demo for the scenes."),
]
InitialModel = Annotated[
    str | None,
    Option(
        metavar="MODEL", help="Start from this model's network and weights: an MLflow URI or a directory."
    ),
]
NoCache = Annotated[bool, Option("--no-cache", help="Ignore stored results. None is deleted.")]
AllowStaleCache = Annotated[
    bool, Option("--allow-stale-cache", help="Accept stored results and checkpoints of different code.")
]
WeightedF = Annotated[bool, Option("--weighted-f", help="Add the weighted F-measure, which is slow.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Model = Annotated[str, Argument(metavar="MODEL", help="An MLflow URI or a model's folder.")]
Port = Annotated[int, Option(min=0, max=65535, help="The port on 127.0.0.1. 0 takes a free one.")]
