"""A file with its own loss takes another batch size only if the loss stays what its model would compute."""

import pytest
import torch

from ort_trainer import InputError
from tests.onnx_files.files import initializers_of, parsed, sgd

REGRESSION = """(float[2, 4] x, float[2, 3] label) => (float loss) {{
    y = MatMul(x, w) d = Sub(y, label) e = Mul(d, d) {} }}"""
TOTAL = "total = ReduceSum<keepdims=0>(e) "


@pytest.mark.parametrize(
    ("ending", "number"),
    [
        (TOTAL + "loss = Div(total, number)", 2.0),
        (TOTAL + "loss = Div(total, number)", 6.0),
        (TOTAL + "loss = Mul(total, number)", 0.5),
        ("part = Div(e, number) loss = ReduceSum<keepdims=0>(part)", 2.0),
        ("mean = ReduceMean<keepdims=0>(e) loss = Mul(mean, number)", 2.0),
    ],
)
def test_a_constant_that_may_be_the_batch_size_keeps_the_file_to_it(ending, number):
    trainer = sgd(parsed(REGRESSION.format(ending), w=(4, 3), number=number))
    with pytest.raises(InputError, match=f"The constant {number:g} of .* may stand for the batch size"):
        trainer.train_step(torch.randn(8, 4), torch.randn(8, 3))


@pytest.mark.parametrize(("operator", "pool"), [("ReduceMean", torch.mean), ("ReduceSum", torch.sum)])
def test_a_plain_mean_or_sum_takes_any_batch_size(operator, pool):
    model = parsed(REGRESSION.format(f"loss = {operator}<keepdims=0>(e)"), w=(4, 3))
    x, label = torch.randn(8, 4), torch.randn(8, 3)
    expected = pool((x @ torch.tensor(initializers_of(model)["w"]) - label).square())
    torch.testing.assert_close(sgd(model).train_step(x, label), expected)


def test_a_scaled_sum_is_mentioned():
    trainer = sgd(parsed(REGRESSION.format(TOTAL + "loss = Mul(total, number)"), w=(4, 3), number=0.35))
    with pytest.warns(UserWarning, match="has constants that were fixed for a batch of 2"):
        trainer.train_step(torch.randn(8, 4), torch.randn(8, 3))
