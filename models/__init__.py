"""Example and benchmark models."""
