"""Convert an old ONNX model: `python tools/convert_model.py IN OUT [--opset N]` is `ort-trainer convert`."""

import sys

from ort_trainer._cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:]])
