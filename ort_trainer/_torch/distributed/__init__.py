"""Connects the ranks of a run through torch.distributed."""
