"""Runs an optimizer's own `step` on our gradients, and saves and restores whatever state it keeps."""
