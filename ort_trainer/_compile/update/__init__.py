"""The graph that accumulates, clips and applies gradients."""
