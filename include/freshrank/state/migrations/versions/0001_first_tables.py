"""Create the first tables."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from freshrank.state.tables import LONG_TEXT, key_type

revision, down_revision = "0001", None


def upgrade() -> None:
    _create("pipelines", {}, {"imported": sa.Boolean()})
    _create(
        "leases",
        {"name": key_type(128)},
        {"token": key_type(32), "machine": key_type(255), "pid": sa.Integer(), "expires": sa.Double()},
    )
    _create(
        "documents",
        {"kind": key_type(32), "name": key_type(255)},
        {"written": sa.Double(), "body": LONG_TEXT},
        time=["kind", "written"],
    )
    _create("period_nodes", {"digest": key_type(32)}, {"body": LONG_TEXT})
    _create(
        "releases", {"number": sa.Integer()}, {"action": key_type(16), "body": LONG_TEXT}, action=["action", "number"]
    )
    _create(
        "versions",
        {"number": sa.Integer()},
        {
            "day": key_type(16),
            "run": key_type(64),
            "outcome": key_type(16),
            "reason": LONG_TEXT,
            "last_release": sa.Integer(),
            "has_plan": sa.Boolean(),
            "model": key_type(16),
            "mirrored": sa.Boolean(),
        },
        day=["day"],
        run=["run"],
        outcome=["outcome", "day", "number"],
        release=["last_release"],
        model=["model"],
        mirrored=["mirrored"],
    )
    _create(
        "remote_blobs",
        {"location": key_type(255)},
        {"name": key_type(255), "written_under": LONG_TEXT, "claimed": sa.Double(), "sizes": LONG_TEXT},
        name=["name"],
    )


def _create(name: str, keys: dict[str, Any], others: dict[str, Any], /, **indexes: list[str]) -> None:
    """Create whatever is missing of a table. MySQL commits each statement, so a killed attempt may have left a part."""
    keys = {"pipeline": key_type(64)} | keys
    table = sa.Table(
        f"freshrank_{name}",
        sa.MetaData(),
        *(sa.Column(column, kind, primary_key=True, autoincrement=False) for column, kind in keys.items()),
        *(sa.Column(column, kind, nullable=column in ("last_release", "sizes")) for column, kind in others.items()),
    )
    table.create(op.get_bind(), checkfirst=True)
    for purpose, columns in indexes.items():
        index = sa.Index(f"{table.name}_by_{purpose}", table.c.pipeline, *(table.c[column] for column in columns))
        index.create(op.get_bind(), checkfirst=True)
