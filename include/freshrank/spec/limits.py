"""These limits are far above real use, and low enough that a wrong file is refused before it fills the memory."""

LINE_BYTES = 4 << 20
# Of a quoted CSV field that has line breaks.
QUOTED_BYTES = 256 << 10
LIST_ITEMS = 10_000
# In one input of one request, over all of its rows.
REQUEST_ITEMS, REQUEST_TEXT_BYTES = 1_000_000, 8 << 20
SEQUENCE_ITEMS = 1000
SEGMENT_CHARACTERS = 1000
COLUMNS = 10_000
NESTING = 32
SPEC_BYTES = 256 << 10
SPEC_VALUES = 100_000
