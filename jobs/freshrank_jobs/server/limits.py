"""The limits on the size of one request."""

MAX_REQUEST_BYTES = 64 << 20
MAX_VALUES = 1 << 24
MAX_NESTING = 32
