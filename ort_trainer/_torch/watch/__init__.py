"""Finds, compares and restores the Python state that a forward reads. See docs/internals/python-watch.md."""
