"""The embedding table: which keys have rows, and how the rows are kept on disk and on the device."""
