import logging

import pytest
import torch


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def builds(caplog):
    """Returns a function that counts the builds so far."""
    caplog.set_level(logging.INFO, "ort_trainer")
    return lambda: sum(record.getMessage().startswith("Building for") for record in caplog.records)
