"""The update graph: optimizers, gradient accumulation and learning-rate schedules."""
