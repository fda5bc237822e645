import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer

import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps a run's precision and processes in a global."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
