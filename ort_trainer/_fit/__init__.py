"""`ORTTrainer.fit`: the training loop, its run's folder and its metrics. Start reading at `fitter`, then `loop`."""
