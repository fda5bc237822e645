"""Runs graphs on a GPU."""
