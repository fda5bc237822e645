"""Random compositions of operations, with shared and broadcast operands, against PyTorch.

Each seed gives one program. For others than the usual ones, run `pytest tests/test_random_graphs.py --seeds 100-199`.
"""

import random

import pytest
import torch
import torch.nn.functional as F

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
    "minimum": torch.minimum,
    "clamp": lambda a, b: a.clamp(-0.5, 0.7),
    "silu": lambda a, b: F.silu(a) * b.cos(),
    "mask": lambda a, b: a.masked_fill(a < -0.3, 0.5) + b,
    "mix": lambda a, b: torch.lerp(a, b, a.sigmoid()),
    "sum over batch": lambda a, b: a.tanh().sum(0, keepdim=True) / a.shape[0],
    "reverse": lambda a, b: a.flip(-2),
    "root mean square": lambda a, b: a * (a.square().mean(-1, keepdim=True) + 0.1).rsqrt(),
    "logsumexp": lambda a, b: a.logsumexp(-1, keepdim=True),
    "flatten": lambda a, b: a.flatten().roll(1).view(a.shape),
}

USUAL_SEEDS = range(16)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", metafunc.config.getoption("seeds") or USUAL_SEEDS)


def draw_program(seed):
    """Returns the steps, each an operation with the places of its two operands, and the sizes of the batches."""
    draw = random.Random(seed)
    names = draw.choices(list(OPERATIONS), k=draw.randint(6, 12))
    steps = [(name, draw.randrange(16), draw.randrange(16)) for name in names]
    return steps, [(draw.randint(1, 4), draw.randint(1, 5)) for _ in range(draw.randint(2, 3))]


def test_the_usual_seeds_use_every_operation():
    assert {name for seed in USUAL_SEEDS for name, _, _ in draw_program(seed)[0]} == set(OPERATIONS)


@pytest.mark.parametrize("contrib", [True, False], ids=["all kernels", "standard"])
def test_random_graph(seed, contrib):
    steps, sizes = draw_program(seed)

    def forward(m, x):
        values = [x * m.scale, m.row, m.single, F.layer_norm(x @ m.matrix, (4,), m.row[0])]
        for name, first, second in steps:
            values.append(OPERATIONS[name](values[~(first % len(values))], values[second % len(values)]))
        return sum(value.sin().mean() for value in values)

    torch.manual_seed(seed)
    weights = {"scale": (), "row": (1, 4), "single": (1, 1, 1), "matrix": (4, 4)}
    model = Lambda(forward, **{name: torch.randn(shape) for name, shape in weights.items()})
    options = {
        "utils": {"native_kernels": None if contrib else False},
        "_internal_use": {"enable_onnx_contrib_ops": contrib},
    }
    assert_follows_pytorch(model, [(torch.randn(*size, 4),) for size in sizes], options=options)
