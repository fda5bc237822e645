"""Training an ONNX file on the arrays of an .npz file, for the `train` command."""

from ort_trainer._cli.file_training.job import Job, run_job

__all__ = ["Job", "run_job"]
