"""The stages in order. Each method's result is what its command prints with --json."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cmi.config import Config
from cmi.data.layout import Layout
from cmi.data.names import SPLITS
from cmi.data.problems import refuse_if_fatal
from cmi.data.shards import ShardReader
from cmi.data.supervision import find_data
from cmi.errors import UserError
from cmi.model_folder import read_description
from cmi.recipes import with_settings
from cmi.remote import AnyPath
from pipelines import display
from pipelines.hardware import place
from pipelines.launch import launch
from pipelines.locations import locate
from pipelines.registry.floors import merge_floors
from pipelines.registry.versions import register, require_valid_name
from pipelines.sharing import has_several_nodes, require_shared_tracking
from pipelines.stages import ablate, tune
from pipelines.stages.generate import generate
from pipelines.stages.label import label, teacher_config
from pipelines.stages.report import report_run
from pipelines.stages.train import InitialModel, Trained, train
from pipelines.workspace import Workspace


class Workflow:
    def __init__(self, workspace: Workspace, data: AnyPath | None, config: Config, name: str) -> None:
        """Refuses whatever can be refused before the first slow stage."""
        self.workspace, self.config, self.name = workspace, config, name
        require_valid_name(name)
        workspace.named_store.require_writable()
        if workspace.request.workers:
            place(workspace.request, workspace.cluster.nodes, config.train.images_per_pass)
        if (
            config.promote.data
            and isinstance(path := locate(config.promote.data), Path)
            and not path.exists()
        ):
            raise UserError(f"promote.data: {path} does not exist.")
        workspace.require_shared_store()
        self.data = data
        self.initial_model: InitialModel | None = None

    def train(self, initial_model: str | None = None) -> dict[str, Any]:
        layout, experiment = self._begin(initial_model)
        return self._describe(self._train(self.config, self._shard(layout, self.config), experiment))

    def tune(self, initial_model: str | None = None) -> dict[str, Any]:
        layout, experiment = self._begin(initial_model, searching=True, with_tests=False)
        return self._tune(layout, experiment) | {"stages": self.workspace.stages}

    def ablate(self, rows: Sequence[str], seeds: int) -> dict[str, Any]:
        rows = ablate.choose_rows(rows)
        layout, experiment = self._begin(ablating=True)
        result = ablate.ablate(
            self.config, self._shard(layout, self.config), rows, seeds, experiment, self.workspace
        )
        return result | {"stages": self.workspace.stages}

    def run(
        self, searching: bool = False, promoting: bool = False, initial_model: str | None = None
    ) -> dict[str, Any]:
        layout, experiment = self._begin(initial_model, searching)
        workspace, config = self.workspace, self.config
        search = self._tune(layout, experiment, for_training=True) if searching else None
        if search:
            config = with_settings(config, search["adopted"])
        shards = self._shard(layout, config)
        trained = self._train(config, shards, experiment)
        result = self._describe(trained)
        if search:
            result["tune"] = search
            trained.run.set_tags({tune.SEARCH_TAG: search["run_id"]})

        evaluation = None
        if ShardReader(shards, "test"):
            evaluation = workspace.evaluate(trained.model, shards, "test")
            named = {
                f"test/{set_name}/{prefix}{score}": value
                for prefix, key in (("", "metrics"), ("unseen/", "metrics_without_overlap"))
                for set_name, scores in evaluation.result.get(key, {}).items()
                for score, value in scores.items()
            }
            trained.run.log_results(named, trained.best_step)
        elif ShardReader(shards, "validation"):
            evaluation = workspace.evaluate(trained.model, shards, "validation")
        result |= evaluation.result if evaluation else {}

        version, cached = register(
            workspace.tracker, self.name, trained.run.id, trained.model, layout, shards
        )
        workspace.mark("register", cached)
        result["model"] = f"models:/{self.name}/{version}"
        merge_floors(workspace.tracker, self.name, config.promote)
        if promoting:
            from pipelines.registry.promotion import promote

            stages = dict(workspace.stages)  # The gate's own shards and scores are not this run's stages.
            result["promotion"] = promote(workspace, self.name, str(version), config.promote)
            workspace.stages = result["stages"] = stages
        if evaluation and all("s_measure" in scores for scores in result["metrics"].values()):
            result["report"] = str(report_run(workspace, result["model"], trained, evaluation))
        return result

    def _begin(
        self,
        initial_model: str | None = None,
        searching: bool = False,
        ablating: bool = False,
        with_tests: bool = True,
    ) -> tuple[Layout, str]:
        """The data's layout, and MLflow's experiment."""
        workspace = self.workspace
        if has_several_nodes(workspace.cluster):
            require_shared_tracking(
                os.environ.get("MLFLOW_TRACKING_URI"), workspace.cluster, searching or ablating
            )
            workspace.tracker.require_remote_artifacts(workspace.tracker.experiment(self.name))
        splits = [split for split in SPLITS if with_tests or split != "test"]
        if initial_model:
            self.initial_model = self._resolve_initial_model(initial_model)
        data = self.data or self._generate()
        # The network decides which inputs discovery needs, and the labels may then select another task.
        if self.initial_model and read_description(self.initial_model.directory).task != "rgb_nir":
            self._inherit_network()
        self.config, layout = find_data(data, self.config, splits)
        self._inherit_network()
        if self.config.task != "full":
            display.note(f"The task is {self.config.task}.")
        if ablating and self.config.task in ("scribble", "rgb_nir"):
            raise UserError(
                f"The ablation is of CMINet's two streams, which {self.config.task} does not train."
            )
        for config in tune.extremes(self.config) if searching else ():
            if len(config.roles_needed) > len(layout.roles):
                layout = find_data(data, config, splits)[1]
        if not any(found.split == "train" for found in layout.sets):
            refuse_if_fatal(layout.problems)
            raise UserError(f"{data} has no training set. Put one in a folder named train.")
        experiment = workspace.tracker.experiment(self.name)
        return workspace.with_depth(layout), experiment

    def _resolve_initial_model(self, reference: str) -> InitialModel:
        directory = self.workspace.model(reference)
        read_description(directory)  # Refuses a directory that holds no model.
        return InitialModel(directory, self.workspace.resolve_alias(reference))

    def _inherit_network(self) -> None:
        if self.initial_model:
            from cmi.training.tasks import inherit_network  # Imports torch.

            self.config = inherit_network(self.config, self.initial_model.directory)

    def _generate(self) -> AnyPath:
        scenes = generate(self.workspace.store, self.config.task)
        self.workspace.mark("generate", scenes.cached)
        return scenes.folder / "data"

    def _shard(self, layout: Layout, config: Config) -> AnyPath:
        return self.workspace.shard(layout, config.data).folder

    def _tune(self, layout: Layout, experiment: str, for_training: bool = False) -> dict[str, Any]:
        by_size = {config.data.size: config for config in (self.config, *tune.extremes(self.config))}
        shards = {size: self._shard(layout, config) for size, config in by_size.items()}
        return tune.tune(self.config, shards, experiment, self.workspace, self.initial_model, for_training)

    def _train(self, config: Config, shards: AnyPath, experiment: str) -> Trained:
        """With unlabelled images, a teacher trains first. Its student begins where it ended."""
        workspace = self.workspace

        def stage(name: str, config: Config, shards: AnyPath, **options: Any) -> Trained:
            on_ray = partial(launch, config, shards, workspace.store, workspace.cluster, workspace.request)
            trained = train(config, shards, experiment, workspace.tracker, on_ray, **options)
            workspace.mark(name, trained.cached)
            return trained

        if not ShardReader(shards, "unlabelled"):
            return stage("train", config, shards, start=self.initial_model)
        tags = {"mlflow.runName": "teacher"}
        teacher = stage(
            "teacher", teacher_config(config, shards), shards, trial_tags=tags, start=self.initial_model
        ).model
        labelled = label(teacher, shards, config.teacher.confidence, workspace)
        workspace.mark("label", labelled.cached)
        parent = self.initial_model.reference if self.initial_model else None
        return stage("train", config, labelled.folder, start=InitialModel(teacher, parent))

    def _describe(self, trained: Trained) -> dict[str, Any]:
        def under(prefix: str) -> dict[str, float]:
            return {
                key.removeprefix(prefix): value
                for key, value in trained.best.items()
                if key.startswith(prefix)
            }

        return {
            "model": str(trained.model),
            "run_id": trained.run.id,
            "labels": trained.labels,
            "validation": under("val/"),
            "metrics": {},
            "embedding": under("embedding/"),
            "stages": self.workspace.stages,
        }
