"""Runs steps and keeps the training state, for any frontend."""
