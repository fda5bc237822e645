"""Each private name of PyTorch does what we use it for. On a new release, a failure here names what moved."""

import ast
import copy
import gc
import inspect
import warnings
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import onnx_ir as ir
import onnxscript
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader

from ort_trainer._torch import compat
from tests.support import Lambda

aten = torch.ops.aten

_USED_THERE_ALONE = ("FunctionMeta", "Replacement", "DimDynamic", "SLoc", "SymNode", "FakeTensorMode")


def offered_names():
    """Returns the public names that compat.py defines, or imports from PyTorch's private modules."""
    body = ast.parse(Path(compat.__file__).read_bytes()).body
    imports = [line for node in body if isinstance(node, ast.Try) for line in node.body]
    names = [alias.asname or alias.name for line in imports for alias in line.names]
    names += [node.name for node in body if isinstance(node, ast.FunctionDef)]
    names += [node.target.id for node in body if isinstance(node, ast.AnnAssign)]
    names += [node.targets[0].id for node in body if isinstance(node, ast.Assign)]
    return [name for name in names if not name.startswith("_") and name not in _USED_THERE_ALONE]


def test_every_name_is_tried_here():
    source = inspect.getsource(inspect.getmodule(test_every_name_is_tried_here))
    assert [name for name in offered_names() if f"compat.{name}" not in source] == []


def operations_in_the_graph_of(function, *args):
    nodes = []
    torch.compile(function, backend=lambda module, _: nodes.extend(module.graph.nodes) or module)(*args)
    return [node for node in nodes if node.op == "call_function"]


def test_the_operations_in_dynamos_graphs():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    def function(x):
        torch._assert_async(x.sum() > 0)
        with torch.no_grad(), torch.autocast("cpu"), torch.autocast("cpu", enabled=False):
            y = torch.vmap(torch.sin)(x.data)
        torch._C._log_api_usage_once("test")
        return Twice.apply(x) + y + torch.from_numpy(np.random.rand(2))

    nodes = operations_in_the_graph_of(function, torch.ones(2, requires_grad=True))
    targets = {node.target for node in nodes}
    names = {target.__name__ for target in targets}
    assert {compat.set_grad_mode, compat.enter_autocast, compat.exit_autocast, compat.data_of} <= targets
    assert (
        compat.CUSTOM_FUNCTION in names and names & set(compat.ASSERTIONS) and names & set(compat.FUNCTION_TRANSFORMS)
    )
    assert names & set(compat.BOOKKEEPING) and sum(map(compat.is_numpy_sampler, targets)) == 1
    entries = [node.args for node in nodes if node.target is compat.enter_autocast]
    assert list(map(compat.enables_autocast, entries)) == [True, False]
    assert compat.is_plain_example(nodes[-1].meta["example_value"])
    assert not compat.is_plain_example(torch.ones(2).to_sparse())
    assert list(map(compat.namespace_of, (aten.add, aten.add.Tensor, torch.add))) == ["aten", "aten", None]


class Functions(TorchFunctionMode):
    """Lists calls, and looks inside those of torch.nn.functional."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        if inspect.isfunction(function) and function.__module__ == "torch.nn.functional":
            with self:
                return compat.redispatch_function(function, types, args, kwargs or {})
        return function(*args, **(kwargs or {}))


class Operators(compat.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.append(operator)
        return operator(*args, **(kwargs or {}))


def test_views_have_the_address_of_their_storage():
    x = torch.ones(3)
    assert compat.storage_address(x) == compat.storage_address(x[1:]) != compat.storage_address(x.clone())


def test_a_weak_reference_to_a_storage_lasts_as_long_as_its_memory():
    weight = torch.ones(3, requires_grad=True)
    hidden = weight.exp()
    reference, loss = weakref.ref(hidden.untyped_storage()), hidden.sum()
    del hidden
    gc.collect()
    assert reference() is not None  # autograd alone holds it
    loss.backward()
    assert reference() is None


def test_a_mode_that_torch_compile_leaves_alone():
    class Negating(compat.UncompiledDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            return -operator(*args, **(kwargs or {}))

    graphs, x = [], torch.ones(2)
    compiled = torch.compile(torch.add, backend=lambda graph, _: graphs.append(graph) or graph)
    with Negating():
        y = compiled(x, x)
    assert (y.tolist(), graphs) == ([-2, -2], [])
    assert not hasattr(Negating.__torch_dispatch__, "__wrapped__")  # by the function that imports Dynamo


def test_trees():
    x = torch.ones(())
    assert compat.tree_leaves({"a": [x, 2], "b": ("text",)}) == [x, 2, "text"]
    assert compat.tree_map_only(torch.Tensor, float, {"a": [x, 2]}) == {"a": [1.0, 2]}


def test_copies_count_as_writes():
    copies = [torch.zeros(2), torch.zeros(1)]
    before = compat.write_count(copies[0])
    compat.copy_all(copies, [torch.ones(2), torch.full((1,), 2.0)])
    assert [copy.tolist() for copy in copies] == [[1, 1], [2]]
    assert compat.write_count(copies[0]) > before


def test_storage_at_an_address_shares_the_memory():
    x = torch.tensor([1, 2, 3], dtype=torch.uint8)
    storage = compat.storage_at_address(x.data_ptr(), x.device, x.nbytes)
    x += 1
    assert storage.tolist() == [2, 3, 4]


def test_hooks_of_a_weight():
    weight = nn.Parameter(torch.ones(1))
    assert not compat.gradient_hooks(weight) and not compat.accumulation_hooks(weight)
    weight.register_hook(print)
    weight.register_post_accumulate_grad_hook(repr)
    assert list(compat.gradient_hooks(weight).values()) == [print]
    assert list(compat.accumulation_hooks(weight).values()) == [repr]


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this build of PyTorch has no FSDP")
@pytest.mark.parametrize("enabled", [False, True])
def test_an_autocast_tells_whether_it_enables(enabled):
    assert compat.autocast_enables(torch.autocast("cpu", enabled=enabled)) is enabled


def test_the_mark_of_a_parameter():
    tensor = torch.ones(2)
    assert not isinstance(tensor, nn.Parameter)
    setattr(tensor, compat.PARAMETER_MARK, True)
    assert isinstance(tensor, nn.Parameter)


def test_flat_parameter():
    from torch.distributed.fsdp import FlatParameter

    assert compat.is_flat_parameter(FlatParameter(torch.ones(2)))
    assert not compat.is_flat_parameter(nn.Parameter(torch.ones(2)))


def test_schema_tells_what_an_operator_writes():
    schema = compat.schema_of(aten.add_.Tensor)
    assert schema.is_mutable
    assert [a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write] == ["self"]


def test_higher_order_operators():
    assert isinstance(torch.ops.higher_order.cond, compat.HigherOrderOperator)
    assert not isinstance(aten.add.Tensor, compat.HigherOrderOperator)


def test_modes_can_be_turned_off():
    x = torch.ones(1)
    with Functions() as functions, Operators() as operators:
        with compat.function_modes_off():
            x.sin()
        with compat.dispatch_modes_off():
            x.cos()
    assert functions.seen == ["cos"]
    assert operators.seen == [aten.sin.default]


def test_a_mode_looks_inside_python_functions():
    x = torch.randn(2, 3)
    with Functions() as functions:
        sample = nn.functional.gumbel_softmax(x, hard=True)
        loss = nn.functional.huber_loss(x, x + 1, reduction="sum")
        nn.functional.sigmoid(nn.functional.dropout(x))
    assert {"gumbel_softmax", "detach", "broadcast_tensors"} <= set(functions.seen)
    assert functions.seen.count("dropout") == 2  # the Python function, then torch.dropout
    torch.testing.assert_close((sample.sum(), loss), (torch.tensor(2.0), torch.tensor(3.0)))


@pytest.mark.parametrize("return_indices", [False, True])
@pytest.mark.parametrize("pool", [nn.functional.max_pool2d, nn.functional.adaptive_max_pool2d])
def test_a_mode_looks_inside_functions_that_choose_between_two(pool, return_indices):
    x = torch.randn(1, 2, 4, 4)
    with Functions():
        actual = pool(x, 2, return_indices=return_indices)
    torch.testing.assert_close(actual, pool(x, 2, return_indices=return_indices))


def test_packing_a_sequence_reaches_function_modes():
    with Functions() as functions:
        nn.utils.rnn.pad_packed_sequence(nn.utils.rnn.pack_padded_sequence(torch.ones(2, 1, 3), [2]))
    assert compat.pack_padded_sequence.__name__ in functions.seen
    assert compat.pad_packed_sequence.__name__ in functions.seen


def test_tables_of_a_module():
    module = Lambda(None, weight=torch.ones(1), child=nn.Linear(1, 1))
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert compat.own_parameters(module) == {"weight": module.weight}
    assert compat.own_buffers(module) == {"saved": module.saved, "unsaved": module.unsaved}
    assert compat.own_modules(module) == {"child": module.child}
    assert compat.unsaved_buffer_names(module) == {"unsaved"}

    module.register_forward_hook(print)
    module.register_forward_pre_hook(print)
    assert [len(getattr(module, name)) for name in compat.TENSOR_AND_MODULE_TABLES] == [1, 2, 1]
    assert [len(getattr(module, name)) for name in compat.FORWARD_HOOK_TABLES] == [1, 1]
    assert not any(getattr(module, name) for name in compat.BACKWARD_HOOK_TABLES)
    module.register_full_backward_hook(print)
    module.register_full_backward_pre_hook(print)
    assert all(getattr(module, name) for name in compat.BACKWARD_HOOK_TABLES)


def test_tables_of_global_hooks():
    hooks = nn.modules.module
    with hooks.register_module_forward_hook(print), hooks.register_module_forward_pre_hook(print):
        assert all(compat.GLOBAL_FORWARD_HOOKS) and not any(compat.GLOBAL_BACKWARD_HOOKS)
    with hooks.register_module_full_backward_hook(print), hooks.register_module_full_backward_pre_hook(print):
        assert all(compat.GLOBAL_BACKWARD_HOOKS) and not any(compat.GLOBAL_FORWARD_HOOKS)


def test_a_running_module_is_on_the_stack():
    module = Lambda(lambda _: [f.frame.f_locals["self"] for f in inspect.stack(0) if f.function == compat.MODULE_CALL])
    assert module() == [module]


def test_calls_of_a_module_are_redirected_but_not_those_of_its_copy():
    module = nn.Identity()
    with compat.redirected_calls(module, lambda x: x + 1):
        with compat.redirected_calls(module, None):
            assert module(1) == 1
        assert (module(1), module.forward(1), copy.deepcopy(module)(1)) == (2, 1, 1)
    assert vars(module) == vars(nn.Identity())


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_backward_pass_tells_of_itself(retain_graph):
    seen = []
    x = torch.ones((), requires_grad=True)
    x.register_hook(lambda _: seen.append((compat.is_in_backward(), compat.backward_keeps_graph())))
    x.exp().backward(retain_graph=retain_graph)
    assert seen == [(True, retain_graph)]
    assert not compat.is_in_backward()


def test_transforms_tell_of_themselves():
    seen = [compat.is_transforming()]
    torch.vmap(lambda x: seen.append(compat.is_transforming()) or x)(torch.ones(1))
    with torch.autograd.forward_ad.dual_level():
        seen.append(compat.is_transforming())
    assert seen == [False, True, True]


def test_an_uncompiled_function_is_left_alone():
    graphs = []
    hook = compat.uncompiled(lambda grad: grad.cos())
    x = torch.ones((), requires_grad=True)
    x.register_hook(hook)
    loss = x * 2
    torch.compile(lambda: loss.backward(), backend=lambda graph, _: graphs.append(graph) or graph)()
    assert (x.grad, graphs) == (torch.tensor(2.0).cos(), [])


def test_a_module_over_another_converts_and_loads_it():
    inner = nn.BatchNorm1d(2)
    parent = nn.Sequential(compat.ModuleOverAnother(inner)).double()
    parent.load_state_dict({f"0.{key}": value + 1 for key, value in inner.state_dict().items()})
    assert inner.weight.dtype is torch.float64
    assert inner.running_var.tolist() == [2, 2]


def test_keys_of_a_state_dict():
    class WithExtraState(nn.Module):
        def get_extra_state(self):
            return 7

    compiled = torch.compile(WithExtraState(), backend="eager")
    assert compiled.state_dict() == {f"{compat.COMPILED_MODULE}.{compat.EXTRA_STATE_KEY}": 7}


def test_batch_norms_share_a_base():
    assert all(issubclass(kind, compat.BatchNormBase) for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm1d, compat.BatchNormBase)


def test_a_loader_keeps_its_persistent_workers():
    loader = DataLoader(range(1), num_workers=1, persistent_workers=True)
    assert iter(loader) is vars(loader)[compat.LOADER_ITERATOR]


@pytest.fixture
def optimizer():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))])


def test_is_exporting():
    class Asking(nn.Module):
        def forward(self, x):
            return x + compat.is_exporting()

    x = torch.zeros(())
    assert torch.export.export(Asking(), (x,)).module()(x) == 1
    assert torch.compile(Asking(), backend="eager", fullgraph=True)(x) == 0


@pytest.mark.parametrize("register", ["register_step_pre_hook", "register_step_post_hook"])
def test_step_hooks(optimizer, register):
    assert not compat.step_hooks(optimizer)
    getattr(optimizer, register)(print)
    assert len(compat.step_hooks(optimizer)) == 1


def test_what_every_optimizer_has_besides_its_state(optimizer):
    compat.mark_stepped(optimizer)
    assert vars(optimizer).keys() - compat.OPTIMIZER_PLUMBING == {"defaults", "state", "param_groups"}


def test_a_marked_optimizer_counts_as_stepped(optimizer):
    early, late = (torch.optim.lr_scheduler.StepLR(optimizer, 1) for _ in range(2))
    with pytest.warns(UserWarning, match="before `optimizer.step"):
        early.step()
    compat.mark_stepped(optimizer)
    with warnings.catch_warnings(action="error"):
        late.step()


def test_members_of_a_scheduler(optimizer):
    kinds = torch.optim.lr_scheduler
    members = [kinds.StepLR(optimizer, 1), kinds.ConstantLR(optimizer)]
    assert compat.member_schedulers(kinds.ChainedScheduler(members)) == members
    assert compat.member_schedulers(kinds.SequentialLR(optimizer, members, [2])) == members
    assert compat.member_schedulers(members[0]) == []


def test_losses_on_labels_reach_function_modes():
    with Functions() as functions:
        for loss in (nn.functional.cross_entropy, nn.functional.nll_loss):
            loss(torch.ones(1, 2), torch.tensor([0]))
    assert {compat.cross_entropy_loss.__name__, compat.nll_loss_nd.__name__} <= set(functions.seen)


@pytest.mark.parametrize("loss", [compat.huber_loss, compat.smooth_l1_loss])
def test_robust_losses_reach_function_modes(loss):
    x, target = torch.tensor([3.0]), torch.zeros(1)
    with Functions() as functions:
        result = getattr(nn.functional, loss.__name__)(x, target)
    assert functions.seen.count(loss.__name__) == 2  # the Python function, then this one
    assert result == loss(x, target, 1, 1.0) == 2.5


def test_leaky_relu_reaches_function_modes():
    with Functions() as functions:
        result = nn.functional.leaky_relu(torch.tensor(-2.0), 0.25)
    assert functions.seen.count(compat.leaky_relu.__name__) == 2  # the Python function, then this one
    assert result == compat.leaky_relu(torch.tensor(-2.0), 0.25) == -0.5


def test_decompositions_of_operators():
    assert compat.is_composite(aten.linear.default) and not compat.is_composite(aten.hardswish.default)
    assert compat.decomposition_table[aten.hardswish.default](torch.tensor(1.5)) == 1.125


def test_a_transformer_asks_whether_its_mask_is_causal():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 2, batch_first=True), 1)
    with mock.patch(compat.CAUSAL_MASK_DETECTOR, return_value=False) as detector:
        encoder(torch.ones(1, 3, 2), torch.zeros(3, 3))
    detector.assert_called_once()


def test_validation_of_distributions():
    before = compat.distributions_validate()
    for wanted in (not before, before):
        torch.distributions.Distribution.set_default_validate_args(wanted)
        assert compat.distributions_validate() is wanted


@pytest.fixture
def sizes():
    return compat.ShapeEnvWithoutPlaces(specialize_zero_one=False)


def guards(sizes):
    return [guard.expr for guard in sizes.guards]


@pytest.mark.parametrize("example", [1, 5])
def test_a_size_is_a_symbol_of_at_least_one(sizes, example):
    size = compat.new_size(sizes, "rows", example)
    assert isinstance(sizes, compat.ShapeEnv)
    assert compat.statically_known_true(size >= 1) and not compat.statically_known_true(size >= 2)
    assert not guards(sizes)
    assert bool(size % 2 == 1)
    assert len(guards(sizes)) == 1


def test_what_is_assumed_of_sizes_is_known(sizes):
    a, b = (compat.new_size(sizes, name, 3) for name in "ab")
    assert not compat.statically_known_true(a == b)
    compat.assume(a == b)
    assert compat.statically_known_true(a == b)
    assert a.node.expr == b.node.expr and compat.first_expression(a) != compat.first_expression(b)


def test_questions_about_sizes_come_through_known_modules_with_their_default(sizes):
    def evaluate(question, hint, *args, **kwargs):
        names = [frame.frame.f_globals["__name__"] for frame in inspect.stack(0)]
        between = names[: names.index(__name__, 1)]
        asked.append((kwargs["fallback_value"], {name for name in between if name.startswith("torch")}))
        return hint

    asked, size = [], compat.new_size(sizes, "rows", 3)
    sizes.evaluate_expr = evaluate
    bool(size == 1)
    torch.fx.experimental.symbolic_shapes.guard_or_false(size == 1)
    assert [default for default, _ in asked] == [None, False]
    assert all(modules <= set(compat.SYMBOLIC_NUMBER_MODULES) for _, modules in asked)


def test_fractions_are_computed_in_pythons_order(sizes):
    size = compat.new_size(sizes, "rows", 3)
    with compat.fractions_in_order():
        share = size * 0.1 * 3
    assert float(share.node.expr.subs(size.node.expr, 10)) == 10 * 0.1 * 3 != 10 * (0.1 * 3)


def test_a_branch_on_values_raises(sizes):
    with pytest.raises(compat.GuardOnDataDependentSymNode):
        bool(sizes.create_unbacked_symint() > 0)


def test_pooling_serves_even_and_odd_sizes(sizes):
    size = compat.new_size(sizes, "rows", 8)
    with compat.pooling_of_any_size(), compat.fake_mode(sizes), compat.enable_python_dispatcher():
        pooled = nn.functional.avg_pool2d(torch.empty(1, size, 4), 2)
    symbol = size.node.expr
    assert pooled.shape[1].node.expr.subs(symbol, 9) == 4
    assert all(guard.subs(symbol, 9) for guard in guards(sizes))


def test_a_tensor_of_symbols_fixes_none(sizes):
    size = compat.new_size(sizes, "rows", 8)
    with compat.fake_mode(sizes):
        assert compat.tensor_of_symbols([size, 2]).shape == (2,)
    assert not guards(sizes)


def test_a_tensor_without_memory_has_symbolic_sizes(sizes):
    class Bare(torch.Tensor):
        __torch_function__ = compat.no_torch_function
        __torch_dispatch__ = classmethod(lambda *_: None)

    size = compat.new_size(sizes, "rows", 8)
    tensor = compat.tensor_without_memory(Bare, (size, 3), (3, 1), torch.float64, True)
    assert (tensor.shape[0].node.expr, tensor.dtype, tensor.requires_grad) == (size.node.expr, torch.float64, True)
    assert not guards(sizes)


def test_operators_can_arrive_whole_or_not_at_all():
    x = torch.ones(1, 1, requires_grad=True)
    with compat.whole_operators(), Operators() as operators, Functions() as functions:
        nn.functional.linear(x, x)
        with compat.plain_tensors():
            x.sin()
    assert (operators.seen, functions.seen) == ([aten.linear.default], ["linear"])


def test_a_parametrization_is_registered_without_a_write():
    layer = nn.Linear(2, 2)
    weight, table = layer.weight, nn.utils.parametrize._cache
    version = weight._version
    with compat.parametrizing_without_writes(), nn.utils.parametrize.cached():
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
        assert torch.equal(layer.weight, weight.tanh())
    assert weight._version == version
    assert nn.utils.parametrize._cache is table and not table


def test_an_export_is_announced():
    with compat.announced_export():
        assert torch.compiler.is_compiling() and torch.compiler.is_exporting()
    assert not torch.compiler.is_compiling()


def test_the_parts_of_the_onnx_exporter():
    exporter = compat.onnx_exporter()
    x = exporter.Value(onnxscript.opset18, type=ir.TensorType(exporter.onnx_dtype(torch.float32)))
    (translate,) = [
        entry.onnx_function for entry in exporter.own_translations() if entry.fx_target is aten.gelu.default
    ]
    with onnxscript.evaluator.default_as(exporter.Recorder(onnxscript.opset18, {})):
        translate(x)
        assert [node.op_type for node in onnxscript.evaluator.default().nodes] == ["Gelu"]
    operands = torch.ones(2, dtype=torch.int64), torch.ones(2)
    promoted = exporter.promotion_rule(aten.mul).preview_type_promotion(operands, {})
    assert promoted.args_dtypes == {0: torch.float32, 1: torch.float32}
    assert exporter.overload_for(aten.mul, operands, {}) is aten.mul.Tensor


def test_custom_functions_are_redirected_and_given_back():
    class Plain(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x * 2)

    class WithSetup(torch.autograd.Function):
        forward = staticmethod(lambda x: x * 3)
        setup_context = staticmethod(lambda context, inputs, output: None)

    def replacement(function, args, kwargs):
        calls.append((function, args, torch.is_grad_enabled()))
        return args[0] * 5

    assert compat.setup_context_of(Plain) is None
    assert compat.setup_context_of(WithSetup) is WithSetup.setup_context
    calls, x, bound_earlier = [], torch.ones((), requires_grad=True), Plain.apply
    with compat.redirect_custom_functions(replacement):
        assert bound_earlier(x) == 5
        with torch.no_grad():
            assert WithSetup.apply(x) == 5
    assert calls == [(Plain, (x,), True), (WithSetup, (x,), False)]
    assert (bound_earlier(x), WithSetup.apply(x)) == (2, 3)
