"""Runs a module's two passes in the runtime, as one node of the autograd graph of the user's own loop."""
