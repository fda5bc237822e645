"""Training an ONNX file on the arrays of an .npz file, for the `train` command."""

from ort_trainer._shell.job import Job, run_job

__all__ = ["Job", "run_job"]
