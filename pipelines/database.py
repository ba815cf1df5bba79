"""A store's own MLflow database: created atomically, and kept in step with the store's location."""

import logging
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

import mlflow
import sqlalchemy

from cmi.errors import UserError
from cmi.files import whole_file

ARTIFACTS = "artifacts"
# Every column in which MLflow records where files are.
_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)
_BUSY_TIMEOUT_SECONDS = 60

logger = logging.getLogger(__name__)
# MLflow prints the traceback of a database error, such as a full disk, and then also raises it.
logging.getLogger("mlflow.store.db.utils").addFilter(lambda record: not record.exc_info)


def get_database_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def prepare_database(path: Path, store_root: Path | None) -> None:
    """Create or repair the database at `path`, and point it at the artifacts in `store_root`.

    The caller holds a lock that keeps other processes from doing the same.
    """
    try:
        if not _is_initialised(path):
            _create_database(path)
        if store_root:
            _relocate_artifacts(path, store_root)
    except (sqlite3.Error, sqlalchemy.exc.OperationalError) as error:
        raise UserError(
            f"MLflow's database {path} cannot be used: {getattr(error, 'orig', error)}. If it is damaged, "
            "move it aside: `cmi run` then logs and registers its finished training again."
        ) from None


def _connect(path: Path) -> closing[sqlite3.Connection]:
    return closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT_SECONDS))


def _is_initialised(path: Path) -> bool:
    """MLflow adds the default experiment after its last migration, so until then no data can be there."""
    if not path.exists():
        return False
    with _connect(path) as connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        return any(
            connection.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone()
            for table in tables & {"experiments", "registered_models"}
        )


def _create_database(path: Path) -> None:
    """SQLite commits each of MLflow's migrations by itself, so an interruption would leave half a schema."""
    logger.debug("Creating %s.", path)
    with tempfile.TemporaryDirectory() as scratch, whole_file(path) as partial:
        template = Path(scratch, path.name)
        mlflow.MlflowClient(get_database_uri(template))
        shutil.copyfile(template, partial)
        # SQLite would apply a journal of the replaced file to the new one.
        Path(f"{path}-journal").unlink(missing_ok=True)


def _relocate_artifacts(path: Path, store_root: Path) -> None:
    artifacts = store_root / ARTIFACTS
    with _connect(path) as connection, connection:
        locations = connection.execute(
            "SELECT DISTINCT artifact_location FROM experiments "
            "WHERE artifact_location LIKE ? AND artifact_location != ?",
            (f"%/{ARTIFACTS}", artifacts.as_uri()),
        ).fetchall()
        for (location,) in locations:
            if _belongs_to_another_store(connection, location, artifacts):
                continue
            logger.info("The store has moved. Replacing %s by %s in %s.", location, artifacts, path)
            for table, column in _LOCATION_COLUMNS:
                _replace_prefix(connection, table, column, location, artifacts.as_uri())
            # Versions that were trained on generated scenes name a data directory within the store.
            old_root = unquote(urlsplit(location).path).removesuffix(f"/{ARTIFACTS}")
            if old_root and location.startswith("file:"):
                _replace_prefix(connection, "model_version_tags", "value", old_root, str(store_root))


def _belongs_to_another_store(connection: sqlite3.Connection, location: str, artifacts: Path) -> bool:
    """True where another store used this database, through MLFLOW_TRACKING_URI, and kept the artifacts."""
    rows = connection.execute(
        "SELECT run_uuid FROM runs JOIN experiments USING (experiment_id) WHERE artifact_location = ?",
        (location,),
    )
    run_ids = [run_id for (run_id,) in rows]
    if any((artifacts / run_id).exists() for run_id in run_ids):
        return False
    other = Path(unquote(urlsplit(location).path))
    return not location.startswith("file:") or any((other / run_id).exists() for run_id in run_ids)


def _replace_prefix(connection: sqlite3.Connection, table: str, column: str, old: str, new: str) -> None:
    connection.execute(
        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
        f"WHERE substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
        {"old": old, "new": new},
    )
