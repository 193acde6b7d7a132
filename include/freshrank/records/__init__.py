"""The record format: gzip TFRecords of a few thousand samples each, stored by column."""
