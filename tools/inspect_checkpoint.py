"""Summarise a checkpoint: `python tools/inspect_checkpoint.py CKPT [--json] [--tensors]` is `ort-trainer inspect`."""

import sys

from ort_trainer._cli import main

if __name__ == "__main__":
    main(["inspect", *sys.argv[1:]])
