"""Alembic runs this file to apply revisions, on the connection that `migrate` gives it."""

from alembic import context

from freshrank.state.tables import REVISION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=REVISION_TABLE)
context.run_migrations()
