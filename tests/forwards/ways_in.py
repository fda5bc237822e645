"""Trains one model beside PyTorch in each of the ways in. The model returns its loss."""

import copy

import pytest

from ort_trainer._compile.lowering.cuda_kernels import nodes_without_kernel
from tests.cuda.stand_in import StandIn
from tests.live.twin import counted_builds
from tests.module.twins import assert_same_as_pytorch, sgd, update
from tests.support import assert_follows_pytorch


def in_trainer(model, batches, *, builds=1, **settings):
    with counted_builds() as built:
        trainer = assert_follows_pytorch(model, batches, **settings)
    assert len(built) == builds, built
    return trainer


def in_module(model, batches, *, builds=1, **settings):
    def script(wrap):
        own = copy.deepcopy(model)
        wrapped, optimizer = wrap(own), sgd(own)
        return own, [update(optimizer, wrapped(*batch)) for batch in copy.deepcopy(batches)]

    assert_same_as_pytorch(script, builds=builds, **settings)


def for_cuda(model, batches, **settings):
    with pytest.MonkeyPatch.context() as patch:
        stand_in = StandIn(patch)
        in_trainer(model, batches, **settings)
    assert stand_in.models
    assert not [node for graph in stand_in.models for node in nodes_without_kernel(graph)]


_SLOW = [pytest.param(way, marks=pytest.mark.slow) for way in (in_module, for_cuda)]
each_way = pytest.mark.parametrize("train", [in_trainer, *_SLOW])
each_way_always = pytest.mark.parametrize("train", [in_trainer, in_module, for_cuda])
