"""Turns a forward graph into the graph of a step, and builds the graph of an update."""
