"""Data parallelism on torch.distributed: the ranks, their messages, gradient buckets and ZeRO."""
