"""Keeps MLflow from migrating a database on its own.

MLflow opens only a database with its own schema. Where an earlier one lacks a table, it migrates
that in place, after which the MLflow that wrote it can no longer open it. So a URI passes through
here before MLflow sees it.
"""

import atexit
import contextlib
import functools
import glob
import os
import shlex
import shutil
import sqlite3
import tempfile
import uuid
from pathlib import Path
from typing import Literal

import mlflow
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from mlflow.store.db import utils as db_utils
from mlflow.store.db.db_types import DATABASE_ENGINES

from orchestrator.tracking import location, transactions
from orchestrator.util.errors import UsageError

_APPLICATION_ID = int.from_bytes(b"kswp")  # SQLite's header has a field for who made the file.
# Release 0.1.0 left no mark. It added its experiment right after MLflow's default one, while the
# file had no run. A file that `mlflow server` made has that server's place for artifacts.
_MADE_WITHOUT_MARK = f"""
    SELECT 1 FROM experiments AS first, experiments AS own
    WHERE first.experiment_id = 0 AND first.artifact_location NOT LIKE 'mlflow-artifacts:%'
        AND own.experiment_id = 1 AND own.artifact_location LIKE 'file:%/{location.ARTIFACTS}'
        AND own.creation_time - first.creation_time < 60000
        AND NOT EXISTS (SELECT 1 FROM runs WHERE start_time < own.creation_time)
"""
_copies: dict[Path, tuple[object, Path]] = {}  # By the original: its state then, and the copy.


def file_of(uri: str) -> Path | None:
    """Of an SQLite database."""
    name = uri.startswith("sqlite") and sqlalchemy.make_url(uri).database
    return Path(name).absolute() if name else None


def lies_in(file: Path, workdir: Path) -> bool:
    """Whether it is that workdir's database, and no link to another."""
    return file.resolve() == workdir.resolve() / location.DATABASE


def prepare_for_writing(uri: str, workdir: Path) -> bool:
    """Whether it migrated the database, as it does only with a workdir's that kernelsweep made."""
    file = file_of(uri)
    if file and not (file.exists() and file.stat().st_size):
        _create(file)
    elif _schema_at(uri) == "earlier":
        if not (file and lies_in(file, workdir) and is_own(file)):
            raise _needs_migration(uri)
        _migrate(file)
        return True
    return False


def readable(uri: str) -> str:
    """The URI to read from. For an earlier MLflow's SQLite file, it is that of a migrated copy."""
    schema = _schema_at(uri)
    if schema == "absent":
        raise UsageError("the database has none of MLflow's tables")
    if schema == "current":
        return uri
    if not (file := file_of(uri)):
        raise _needs_migration(uri)
    return location.sqlite_uri(current_copy(file))


def _schema_at(uri: str) -> Literal["absent", "earlier", "current"]:
    if uri.partition(":")[0].partition("+")[0] not in DATABASE_ENGINES:
        return "current"  # A server keeps its database to itself.
    engine = db_utils.create_sqlalchemy_engine(uri)
    try:
        with engine.connect() as connection:
            revision = MigrationContext.configure(connection).get_current_revision()
            if not revision and not sqlalchemy.inspect(connection).has_table("experiments"):
                return "absent"
    finally:
        engine.dispose()
    if revision and revision not in _revisions():
        raise UsageError(
            f"the database is from a later MLflow than {mlflow.__version__}: "
            "pip install --upgrade mlflow"
        )
    return "current" if revision == _revisions()[0] else "earlier"


@functools.cache
def _revisions() -> list[str]:
    """Those that the installed MLflow knows, from its own back to the first."""
    scripts = ScriptDirectory(str(Path(mlflow.__file__).parent / "store/db_migrations"))
    return [script.revision for script in scripts.walk_revisions()]


def _needs_migration(uri: str) -> UsageError:
    return UsageError(
        f"the database is from an earlier MLflow than {mlflow.__version__}, and is not "
        "kernelsweep's to migrate: install that MLflow, or back it up and run "
        f"mlflow db upgrade {shlex.quote(location.shown(uri))}"
    )


def connected(file: Path) -> contextlib.closing[sqlite3.Connection]:
    return contextlib.closing(sqlite3.connect(file, timeout=transactions.BUSY_S))


def is_own(file: Path) -> bool:
    """Whether kernelsweep made it."""
    with connected(file) as database:
        if database.execute("PRAGMA application_id").fetchone() == (_APPLICATION_ID,):
            return True
        with contextlib.suppress(sqlite3.OperationalError):  # It is older than those columns.
            return bool(database.execute(_MADE_WITHOUT_MARK).fetchone())
    return False


def _create(file: Path) -> None:
    """MLflow takes seconds to make its tables, and can't open a file where that was cut short."""
    draft = file.with_name(f".{file.name}.{uuid.uuid4().hex}.tmp")
    file.parent.mkdir(parents=True, exist_ok=True)
    for stale in file.parent.glob(f".{glob.escape(file.name)}.*.tmp*"):
        stale.unlink(missing_ok=True)
    try:
        with connected(draft) as database:
            database.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        mlflow.MlflowClient(location.sqlite_uri(draft)).search_experiments()
        draft.rename(file)
    finally:
        draft.unlink(missing_ok=True)


def _migrate(file: Path) -> None:
    """Each step is a transaction, so a migration that is cut short goes on the next time."""
    engine = transactions.engine(location.sqlite_uri(file))
    try:
        db_utils._upgrade_db(engine)  # It is all that `mlflow db upgrade` does.
    finally:
        engine.dispose()


def current_copy(file: Path) -> Path:
    """A temporary copy, with the installed MLflow's schema.

    A file has one copy until the process ends, because MLflow never closes a database.
    """
    file = file.resolve()
    parts = (path.stat() for path in (file, Path(f"{file}-wal")) if path.exists())
    state = [(part.st_ino, part.st_size, part.st_mtime_ns) for part in parts]
    if file not in _copies:
        folder = tempfile.mkdtemp(prefix="kernelsweep-")
        atexit.register(_remove, folder, os.getpid())
        _copies[file] = None, Path(folder, location.DATABASE)
    copied, copy = _copies[file]
    if copied != state:
        with connected(file) as source, connected(copy) as target:
            source.backup(target)
        _migrate(copy)
        _copies[file] = state, copy
    return copy


def _remove(folder: str, owner: int) -> None:
    """A forked child runs its parent's exit handlers, and must leave the folder."""
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
