"""Finds formulas in a forward graph, and makes one composite node of each."""
