import pytest
from accelerate.state import AcceleratorState
from huggingface_hub import constants

constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each trainer. The variable has been read by now


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """Accelerate keeps a run's precision and processes in a global."""
    yield
    AcceleratorState._reset_state(reset_partial_state=True)
