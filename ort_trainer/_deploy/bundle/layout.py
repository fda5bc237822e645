"""The names of a bundle's files and state tensors. docs/bundles.md specifies them, and every release must read them."""

FORMAT, FORMAT_VERSION = "ort_trainer.bundle", 1

MANIFEST, STATE, RESUME = "manifest.json", "state.safetensors", "resume.ckpt"
GRAPHS = {kind: f"{kind}.onnx" for kind in ("gradient", "update", "evaluation")}

STEP, UPDATES = "progress/step", "progress/optimization_step"
RATE, NORM, ALL_FINITE = "progress/lr", "progress/grad_norm", "progress/all_finite"
POSITION, LIMIT = "schedule/position", "schedule/limit"
WINDOW_COUNT, WINDOW_LENGTH = "window/count", "window/length"
SUMS = "window/sum/"


def setting(group: int, key: str) -> str:
    return f"schedule/{group}/{key}"
