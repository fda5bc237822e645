"""The update's kernels against their standard forms, and its stages in one run against the same in three."""

import functools

import numpy as np
import pytest

from ort_trainer._compile.update import algorithms
from ort_trainer._compile.update.builder import Clipping, gradient_scale
from ort_trainer._compile.update.in_place import UpdateGroup, UpdateSpec
from ort_trainer._graph.target import Target
from ort_trainer._graph.tensor_ref import TensorRef
from ort_trainer._runtime.device import CpuDevice
from ort_trainer._runtime.direct_update import DirectUpdate
from ort_trainer._runtime.update import UpdateProgram, UpdatePrograms
from tests.native.graphs import normal

SIZES = 1, 17, 70001, 3
GROUP = {"lr": 0.1, "momentum": 0.9, "dampening": 0, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.1}
GROUP |= {"ratio_min": 0.5, "ratio_max": 10}

each_algorithm = pytest.mark.parametrize(
    "algorithm",
    [
        algorithms.PlainSGD(),
        algorithms.MomentumSGD(coupled_decay=True, nesterov=True),
        algorithms.MomentumSGD(nesterov=True),
        algorithms.Adam(decoupled_decay=True),
        algorithms.Lamb(),
    ],
)


def programs_for(native):
    return UpdatePrograms(CpuDevice(Target(threads=2, native=native)))


def operands_for(algorithm):
    """Returns the tensors, and for each size the positions of a gradient, a weight and the slots among them."""
    rows = [[normal(size), -normal(size), *(normal(size) ** 2 for _ in algorithm.slots)] for size in SIZES]
    tensors = tuple(TensorRef.of_array(array) for row in rows for array in row)
    return tensors, tuple(map(tuple, np.arange(len(tensors)).reshape(len(SIZES), -1).tolist()))


def run(programs, tensors, scalars, **stages):
    spec = UpdateSpec(tuple(tensor.shape for tensor in tensors), **stages)
    return programs.program_for(spec).run(tensors, [scalars])


def values_of(tensors):
    return np.concatenate([tensor.numpy() for tensor in tensors])


@each_algorithm
def test_updates(algorithm):
    results = []
    for native in (True, False):
        tensors, rows = operands_for(algorithm)
        run(programs_for(native), tensors, algorithm.all_scalars(GROUP, 3, 0.5), groups=(UpdateGroup(algorithm, rows),))
        results.append(values_of(tensors))
    np.testing.assert_allclose(*results, rtol=2e-5, atol=2e-6)


@each_algorithm
@pytest.mark.parametrize("limit", [0.3, 1e6])
def test_one_run_gives_the_bits_of_three(algorithm, limit):
    programs = programs_for(native=True)
    sums = tuple(TensorRef.of_array(normal(size) / 7) for size in SIZES)
    apart, rows = operands_for(algorithm)
    gradients = [apart[row[0]] for row in rows]
    programs.add(gradients, sums)
    norm = programs.norm({str(index): gradient for index, gradient in enumerate(gradients)})
    scale = gradient_scale(norm / 3, 3, Clipping(limit, 1e-6))
    run(programs, apart, algorithm.all_scalars(GROUP, 3, scale), groups=(UpdateGroup(algorithm, rows),))

    fused, _ = operands_for(algorithm)
    fused_norm = run(
        programs,
        fused + sums,
        algorithm.all_scalars(GROUP, 3, 1.0) | {"limit": limit, "margin": 1e-6, "divisor": 3},
        accumulated=tuple((row[0], len(fused) + index) for index, row in enumerate(rows)),
        measured=tuple(row[0] for row in rows),
        groups=(UpdateGroup(algorithm, rows, clips=True),),
    )
    assert fused_norm == norm
    assert values_of(fused).tobytes() == values_of(apart).tobytes()


@each_algorithm
def test_a_direct_call_gives_the_bits_of_a_run(algorithm):
    device = CpuDevice(Target(threads=2, native=True))
    results = []
    for new_program in (DirectUpdate, functools.partial(UpdateProgram, device)):
        tensors, rows = operands_for(algorithm)
        spec = UpdateSpec(tuple(tensor.shape for tensor in tensors), groups=(UpdateGroup(algorithm, rows),))
        new_program(spec).run(tensors, [algorithm.all_scalars(GROUP, 3, 0.5)])
        results.append(values_of(tensors).tobytes())
    assert results[0] == results[1] != values_of(operands_for(algorithm)[0]).tobytes()
