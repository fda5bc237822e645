"""The names by which a saved ONNX file says how it trains. Released files hold them, so they never change."""

# A boolean input that turns dropout on.
TRAINING_MODE = "training_mode"

# Keys in the model's metadata.
TRAINABLE = "ort_trainer.trainable"  # the initializers that train, as a JSON list
LOSS = "ort_trainer.loss"  # the output that is the loss
UNTRAINABLE = "ort_trainer.untrainable"  # why the file cannot train as the model did

# Keys in a node's metadata.
GRADIENT = "ort_trainer.gradient"  # how its gradient differs from the operator's
STATISTICS = "ort_trainer.statistics"  # "frozen" on a BatchNormalization that never uses a batch's statistics
