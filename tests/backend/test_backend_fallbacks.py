"""What the runtime cannot take runs in PyTorch, with one warning, and the rest stays in the runtime."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ort_trainer import UnsupportedModelError
from ort_trainer._compile.autodiff.rules import RULES
from ort_trainer._torch.tracing.tensor import TracedTensor
from tests.backend.compiling import assert_same, compiled

CALLS = []


@torch.library.custom_op("backend_tests::note", mutates_args=())
def note(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x.shape)
    return x + 1


note.register_fake(torch.empty_like)
note.register_autograd(lambda ctx, grad: grad)


def calls(*rows):
    return [(torch.randn(count, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)) for count in rows]


def around(middle):
    return lambda x, w: middle((x @ w).tanh(), w).sigmoid() @ w


def warnings_of_ours(caught):
    return [str(one.message) for one in caught if "onnxrt" in str(one.message)]


def steps_back(output):
    """Names the nodes of autograd behind a tensor."""
    pending = [output.grad_fn]
    for node in pending:
        pending += [earlier for earlier, _ in node.next_functions if earlier is not None and earlier not in pending]
    return [node.name() for node in pending]


@pytest.mark.parametrize(
    ("name", "middle"),
    [
        ("igamma", lambda h, w: torch.igamma(w.detach()[0].exp(), h + 3)),  # no translation
        ("linalg_det", lambda h, w: h * torch.linalg.det(w)),  # no gradient rule
        ("acos", lambda h, w: (h * 1j).acos().abs()),  # complex tensors pass to it and from it
        ("note", lambda h, w: note(h)),
        ("vmap", lambda h, w: torch.vmap(torch.sin)(h)),
    ],
)
@pytest.mark.usefixtures("determinants_without_rule")
def test_one_operator_runs_in_pytorch_with_one_warning(name, middle):
    function = around(middle)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_same(function, *calls(3, 3, 5, 6), options=None)
    (message,) = warnings_of_ours(caught)
    assert name in message and (name == "vmap" or f"at {__file__}:" in message)
    assert "tanh" not in message and "matmul" not in message
    nodes = steps_back(compiled(function, None)(*calls(3)[0]))
    assert nodes.count("ORTModuleFunctionBackward") == 2 and not {"MmBackward0", "TanhBackward0"} & set(nodes)
    for _ in range(2):
        with pytest.raises(UnsupportedModelError, match=name):
            compiled(function)(*calls(3)[0])


def test_a_custom_operator_runs_once_in_each_call():
    CALLS.clear()
    ours = compiled(around(lambda h, w: note(h)), None)
    with pytest.warns(match="custom operator"):
        for arguments in calls(3, 3):
            ours(*arguments)
    assert len(CALLS) == 2


@pytest.mark.usefixtures("determinants_without_rule")
def test_a_missing_gradient_beside_a_loss_is_found_before_the_backward_pass():
    with pytest.warns(match="linalg_det"):
        assert_same(lambda x, w: ((x @ w).sum(), torch.linalg.det(w) * x), *calls(3), options=None)


def test_an_operator_that_fails_the_check_is_found_by_halving(monkeypatch):
    monkeypatch.setitem(RULES, "Cos", lambda op, node, grad: [grad])
    with pytest.warns(match="- cos at .*disagrees with PyTorch") as caught:
        assert_same(around(lambda h, w: h.exp().cos().sin()), *calls(3, 3, 4), options=None)
    (message,) = warnings_of_ours(caught)
    assert message.count("\n  - ") == 1


@pytest.mark.filterwarnings("ignore:The backend 'onnxrt'")
def test_an_edit_shows_in_an_input_that_shares_its_memory():
    def function(a, b):
        a.add_(1)
        return a * b

    ours = compiled(function, None)
    for shares in (False, True):
        memory = torch.arange(5.0)
        result = ours(memory[:4], (memory if shares else memory.clone())[1:])
        assert result.tolist() == ([2, 6, 12, 16] if shares else [1, 4, 9, 16])


@torch.compiler.allow_in_graph
def fixes_its_size(x):
    return x * (int(x.shape[0]) if type(x) is TracedTensor else x.shape[0])


def test_an_operator_that_needs_a_build_for_each_size_gets_only_a_few(builds):
    function = around(lambda h, w: fixes_its_size(h))
    with pytest.warns(match="fixes_its_size.*each new size"):
        assert_same(function, *calls(*range(2, 9)), options=None)
    before = builds()
    assert_same(function, *calls(*range(9, 14)), options=None)
    assert builds() == before


def test_a_sparse_gradient_stays_sparse():
    table = nn.Embedding(5, 4, sparse=True)
    with pytest.warns(match="embedding.*sparse"):
        compiled(lambda x: table(x).sin(), None)(torch.tensor([1])).sum().backward()
    assert table.weight.grad.is_sparse


def test_bad_options_are_named():
    for options, message in ({"strict": 1}, "True or False"), ({"utils": {"max_grad_norm": 1.0}}, "clip_grad_norm_"):
        with pytest.raises(RuntimeError, match=message):
            compiled(F.relu, options)(torch.ones(2))
