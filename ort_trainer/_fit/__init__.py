"""`ORTTrainer.fit`. `catalog` and `metrics` import no PyTorch, since commands read a run's folder through them."""
