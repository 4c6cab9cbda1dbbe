"""A log as arrays, its structure, and the encoding of its columns."""
