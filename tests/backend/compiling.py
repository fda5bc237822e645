"""Compares compiled functions and models with PyTorch."""

import copy

import torch
from torch.utils._pytree import tree_leaves

STRICT = {"strict": True}


def compiled(function, options=STRICT, **settings):
    return torch.compile(function, backend="onnxrt", options=options, **settings)


def tensors_in(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def outcome(function, args, seed=0):
    """Returns the results, their strides, and the arguments and their gradients after a backward pass."""
    args = copy.deepcopy(args)
    torch.manual_seed(seed)
    results = function(*args)
    wanting = [x for x in tensors_in(results) if x.requires_grad]
    if wanting:
        sum((x * torch.linspace(1, 2, x.numel()).view(x.shape)).sum() for x in wanting).backward()
    layouts = [(x.requires_grad, x.is_contiguous()) for x in tensors_in(results)]
    return results, layouts, args, [x.grad for x in tensors_in(args)]


def assert_same(function, *calls, options=STRICT, tolerance=2e-5, **settings):
    ours = compiled(function, options, **settings)
    for seed, args in enumerate(calls):
        actual, expected = outcome(ours, args, seed), outcome(function, args, seed)
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_trains_alike(model, batches, options=STRICT, tolerance=1e-4, seed=torch.manual_seed, rate=0.01, **settings):
    """The model takes a dict, and returns the loss first. Returns the losses."""
    twin = copy.deepcopy(model)
    runs = [(model, compiled(model, options, **settings)), (twin, twin)]
    optimizers = [torch.optim.SGD(one.parameters(), lr=rate) for one in (model, twin)]
    losses = []
    for step, batch in enumerate(batches):
        found = []
        for (module, function), optimizer in zip(runs, optimizers, strict=True):
            seed(step)
            optimizer.zero_grad()
            loss = tensors_in(function(**batch))[0]
            loss.backward()
            found.append((loss, {name: x.grad for name, x in module.named_parameters()}, dict(module.named_buffers())))
            optimizer.step()
        scale = max(1.0, *(x.abs().max().item() for x in tensors_in(found[1][1])))
        torch.testing.assert_close(*found, rtol=tolerance, atol=tolerance * scale)
        losses.append(found[0][0].item())
    return losses
