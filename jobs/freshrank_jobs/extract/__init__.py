"""Turns logs into records. `job.py` has the whole flow, whose steps are in these modules:

list     selection, days                    which days lack records, and their files
read     reader, logs/parts                 each task's used columns, as Arrow tables
shape    joins, expressions, queries        joined and derived columns; Spark gets only the SQL that needs it
encode   batches                            the model's inputs and labels, or a reason to reject the row
write    scan, drafts, records/shards       shards, cut into `slices`, with `counters` and without `duplicates`
publish  job, history, bundle               revisions, the snapshot and the joined tables, once the checks pass
"""
