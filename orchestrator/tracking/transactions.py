"""Transactions on MLflow's SQLite file that span several of its calls."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from sqlalchemy import Engine, create_engine, event
from sqlalchemy.orm import Session

BUSY_S = 60  # How long to wait for another process's write.


@functools.cache
def engine(uri: str, begin: str = "BEGIN") -> Engine:
    """Python's sqlite3 would begin no transaction for a savepoint or a change of the schema."""
    made = create_engine(uri, connect_args={"isolation_level": None, "timeout": BUSY_S})
    event.listen(made, "begin", lambda connection: connection.exec_driver_sql(begin))
    return made


@contextmanager
def joined(uri: str) -> Iterator[None]:
    """MLflow waits for the disk four times for a run. In this block, its commits are savepoints."""

    def join(session: Session, _: object) -> None:
        session.bind, session.join_transaction_mode = connection, "create_savepoint"
        session.expire_on_commit = False  # MLflow closes it right after its commit.

    # A transaction that has read first would not wait for another writer.
    with engine(uri, "BEGIN IMMEDIATE").begin() as connection:
        event.listen(Session, "after_transaction_create", join)
        try:
            yield
        finally:
            event.remove(Session, "after_transaction_create", join)
