"""Users' files may hold our options, counters and errors, under the module names of an earlier release."""

import pickle
import subprocess
import sys

from ort_trainer import ORTTrainerOptions, TrainStepInfo
from ort_trainer._base.errors import CheckpointNotFoundError, ModelNotFoundError
from tests.support import ROOT

PICKLED = {
    "ort_trainer._options": ORTTrainerOptions({"batch": {"gradient_accumulation_steps": 4}}),
    "ort_trainer._step_info": TrainStepInfo(None, step=3),
    "ort_trainer._errors": CheckpointNotFoundError("no such checkpoint"),
    "ort_trainer._convert.errors": ModelNotFoundError("no such model"),
}


def test_pickles_load_in_a_process_that_has_not_imported_the_package():
    data = b""
    for module, value in PICKLED.items():
        pickled = pickle.dumps(value, protocol=2)  # that of torch.save, in which a name is a line of text
        data += pickled.replace(type(value).__module__.encode(), module.encode())
    code = f"import pickle, sys; print([pickle.load(sys.stdin.buffer) for _ in range({len(PICKLED)})])"
    result = subprocess.run([sys.executable, "-c", code], input=data, cwd=ROOT, capture_output=True)
    assert result.stdout.decode().strip() == repr(list(PICKLED.values())), result.stderr
