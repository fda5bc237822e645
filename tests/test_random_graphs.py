"""Random compositions of operations, with shared and broadcast operands, against PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import Lambda, assert_follows_pytorch

# Each maps values that broadcast to [batch, length, 4] to another such value, and keeps it moderate.
OPERATIONS = {
    "add": lambda a, b: a + b,
    "subtract": lambda a, b: a - 0.5 * b,
    "multiply": lambda a, b: a.tanh() * b,
    "divide": lambda a, b: a / (1 + b * b),
    "maximum": torch.maximum,
    "where": lambda a, b: torch.where(a > 0, a, b),
    "detach": lambda a, b: a.detach().sigmoid() * b,
    "relu": lambda a, b: F.relu(a),
    "gelu": lambda a, b: F.gelu(a),
    "softmax": lambda a, b: a.softmax(-1),
    "softmax over length": lambda a, b: a.log_softmax(-2),
    "mean": lambda a, b: a.mean(-2, keepdim=True),
    "largest": lambda a, b: a.amax(-1, keepdim=True),
    "last": lambda a, b: a[..., -1:, :],
    "rotate": lambda a, b: torch.cat([a[..., 1:], a[..., :1]], -1),
    "running mean": lambda a, b: a.cumsum(-2) / a.shape[-2],
    "attend": lambda a, b: (a @ a.transpose(-1, -2)).tanh() @ a / a.shape[-2],
}

steps = st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, 15), st.integers(0, 15))
sizes = st.tuples(st.integers(1, 4), st.integers(1, 5))


@pytest.mark.parametrize("contrib", [True, False])
@settings(max_examples=10, derandomize=True, deadline=None, database=None)
@given(program=st.lists(steps, min_size=6, max_size=12), shapes=st.lists(sizes, min_size=2, max_size=3))
def test_random_graph(contrib, program, shapes):
    def forward(m, x):
        values = [x * m.scale, m.row, m.single, F.layer_norm(x @ m.matrix, (4,), m.row[0])]
        for name, first, second in program:
            values.append(OPERATIONS[name](values[~(first % len(values))], values[second % len(values)]))
        return sum(value.sin().mean() for value in values)

    torch.manual_seed(0)
    weights = {"scale": (), "row": (1, 4), "single": (1, 1, 1), "matrix": (4, 4)}
    model = Lambda(forward, **{name: torch.randn(shape) for name, shape in weights.items()})
    options = {
        "utils": {"native_kernels": None if contrib else False},
        "_internal_use": {"enable_onnx_contrib_ops": contrib},
    }
    assert_follows_pytorch(model, [(torch.randn(*shape, 4),) for shape in shapes], options=options)
