"""The tables of the state database. A change here needs a revision in `migrations/versions`."""

import sqlalchemy as sa
from sqlalchemy.dialects import mysql

# The newest revision. Alembic is imported only when a database is at another one.
REVISION = "0001"
REVISION_TABLE = "freshrank_revision"


def key_type(length: int) -> sa.types.TypeEngine[str]:
    """Return a text type that every database compares byte by byte, so that names keep their case and periods sort."""
    return (
        sa.String(length)
        .with_variant(sa.String(length, collation="C"), "postgresql")
        .with_variant(sa.String(length, collation="utf8mb4_bin"), "mysql")
    )


LONG_TEXT = sa.Text().with_variant(mysql.LONGTEXT(collation="utf8mb4_bin"), "mysql")

metadata = sa.MetaData()


def _table(name: str, *columns: sa.schema.SchemaItem) -> sa.Table:
    return sa.Table(f"freshrank_{name}", metadata, sa.Column("pipeline", key_type(64), primary_key=True), *columns)


# Every write transaction begins by locking its pipeline's row here.
pipelines = _table("pipelines", sa.Column("imported", sa.Boolean, nullable=False))

leases = _table(
    "leases",
    sa.Column("name", key_type(128), primary_key=True),
    sa.Column("token", key_type(32), nullable=False),
    sa.Column("machine", key_type(255), nullable=False),
    sa.Column("pid", sa.Integer, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
)

documents = _table(
    "documents",
    sa.Column("kind", key_type(32), primary_key=True),
    sa.Column("name", key_type(255), primary_key=True),
    sa.Column("written", sa.Double, nullable=False),
    sa.Column("body", LONG_TEXT, nullable=False),
    sa.Index("freshrank_documents_by_time", "pipeline", "kind", "written"),
)

period_nodes = _table(
    "period_nodes", sa.Column("digest", key_type(32), primary_key=True), sa.Column("body", LONG_TEXT, nullable=False)
)

releases = _table(
    "releases",
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("action", key_type(16), nullable=False),
    sa.Column("body", LONG_TEXT, nullable=False),
    sa.Index("freshrank_releases_by_action", "pipeline", "action", "number"),
)

versions = _table(
    "versions",
    sa.Column("number", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("day", key_type(16), nullable=False),
    sa.Column("run", key_type(64), nullable=False),
    sa.Column("outcome", key_type(16), nullable=False),
    sa.Column("reason", LONG_TEXT, nullable=False),
    sa.Column("last_release", sa.Integer),
    sa.Column("has_plan", sa.Boolean, nullable=False),
    sa.Column("model", key_type(16), nullable=False),
    sa.Column("mirrored", sa.Boolean, nullable=False),
    sa.Index("freshrank_versions_by_day", "pipeline", "day"),
    sa.Index("freshrank_versions_by_run", "pipeline", "run"),
    sa.Index("freshrank_versions_by_outcome", "pipeline", "outcome", "day", "number"),
    sa.Index("freshrank_versions_by_release", "pipeline", "last_release"),
    sa.Index("freshrank_versions_by_model", "pipeline", "model"),
    sa.Index("freshrank_versions_by_mirrored", "pipeline", "mirrored"),
)

# One row for each folder that an attempt has claimed on HDFS or S3.
remote_blobs = _table(
    "remote_blobs",
    sa.Column("location", key_type(255), primary_key=True),
    sa.Column("name", key_type(255), nullable=False),
    sa.Column("written_under", LONG_TEXT, nullable=False),
    sa.Column("claimed", sa.Double, nullable=False),
    sa.Column("sizes", LONG_TEXT),  # JSON with the size of each file; null until the blob is published
    sa.Index("freshrank_remote_blobs_by_name", "pipeline", "name"),
)
