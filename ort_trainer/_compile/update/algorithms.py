"""Each optimizer as elementwise nodes, plus the scalars that the host computes for them at every update.

An instance holds only what shapes the graph, so a changed rate or momentum needs no new session. Groups use the keys
of `torch.optim`. `scale` carries clipping, averaging and `maximize`, and is folded into other scalars where it can be.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import onnx_ir as ir

from ort_trainer._compile.update.multi_tensor import Kernel, NativeKernel, Scalars
from ort_trainer._graph.builder import Builder

Group = Mapping[str, Any]


@dataclass(frozen=True)
class Algorithm(Kernel):
    """Its operands are the gradient, the weight, and one tensor for each slot."""

    counts_steps: ClassVar[bool] = True
    coupled_decay: bool = False  # the decay joins the gradient

    @property
    def slots(self) -> tuple[str, ...]:
        """The keys of its tensors in `optimizer.state`."""
        raise NotImplementedError

    def scalars(self, group: Group, step: int, scale: float) -> dict[str, float]:
        """`step` numbers this weight's updates from 1.

        A bundle traces this. So `step`, `scale` and what schedulers move may meet only arithmetic and `>`.
        """
        raise NotImplementedError

    def update(self, op: Builder, k: Scalars, grad: ir.Value, *state: ir.Value) -> Sequence[ir.Value]:
        """The new weight and slots."""
        raise NotImplementedError

    def all_scalars(self, group: Group, step: int, scale: float) -> dict[str, float]:
        if not self.coupled_decay:
            return self.scalars(group, step, scale)
        return {**self.scalars(group, step, 1.0), "raw_scale": scale, "coupled_decay": group["weight_decay"]}

    def emit(self, op: Builder, k: Scalars, *operands: ir.Value) -> Sequence[ir.Value | None]:
        grad, weight, *state = operands
        if self.coupled_decay:
            grad = _blend(op, grad, k["raw_scale"], weight, k["coupled_decay"])
        return [None, *self.update(op, k, grad, weight, *state)]


def _native_scalars(*keys: str) -> dict[str, float]:
    return {"raw_scale": 1.0, "coupled_decay": 0.0} | dict.fromkeys(keys, math.nan)


def _blend(op: Builder, a: ir.Value, a_share: ir.Value, b: ir.Value, b_share: ir.Value) -> ir.Value:
    return op.Add(op.Mul(a, a_share), op.Mul(b, b_share))


def _mean_square(op: Builder, average: ir.Value, keep: ir.Value, x: ir.Value, root_share: ir.Value) -> ir.Value:
    # Scaling before squaring keeps a huge gradient that is being clipped from overflowing.
    scaled = op.Mul(x, root_share)
    return op.Add(op.Mul(average, keep), op.Mul(scaled, scaled))


@dataclass(frozen=True)
class SGD(Algorithm):
    counts_steps = False
    momentum: bool = False
    nesterov: bool = False

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    @property
    def native(self) -> NativeKernel | None:
        if not self.momentum:
            return NativeKernel("PlainSgdUpdate", _native_scalars("rate"), (1,))
        scalars = _native_scalars("momentum", "share", "scale", "rate") | {"nesterov": float(self.nesterov)}
        return NativeKernel("SgdUpdate", scalars, (1, 2))

    def scalars(self, group: Group, step: int, scale: float) -> dict[str, float]:
        if not self.momentum:
            return {"rate": group["lr"] * scale}
        undamped = 1 - group["dampening"] * (step > 1)
        return {"rate": group["lr"], "momentum": group["momentum"], "share": scale * undamped, "scale": scale}

    def update(self, op: Builder, k: Scalars, grad: ir.Value, *state: ir.Value) -> Sequence[ir.Value]:
        weight, *velocity = state
        direction = grad
        if self.momentum:
            direction = velocity[0] = _blend(op, velocity[0], k["momentum"], grad, k["share"])
            if self.nesterov:
                direction = _blend(op, direction, k["momentum"], grad, k["scale"])
        return [op.Sub(weight, op.Mul(direction, k["rate"])), *velocity]


def _moment_scalars(group: Group, step: int, scale: float) -> tuple[dict[str, float], float, float]:
    """The scalars of `_moments`, the first moment's bias correction, and the root of the second's."""
    beta1, beta2 = group["betas"]
    if not type(beta1) is type(beta2) is float:
        beta1, beta2 = (beta.item() if hasattr(beta, "item") else beta for beta in (beta1, beta2))
    scalars = {"beta1": beta1, "beta2": beta2, "share1": (1 - beta1) * scale, "share2": (1 - beta2) ** 0.5 * scale}
    if not group.get("bias_correction", True):
        return scalars, 1.0, 1.0
    return scalars, 1 - beta1**step, (1 - beta2**step) ** 0.5


def _moments(op: Builder, k: Scalars, grad: ir.Value, first: ir.Value, second: ir.Value) -> list[ir.Value]:
    return [_blend(op, first, k["beta1"], grad, k["share1"]), _mean_square(op, second, k["beta2"], grad, k["share2"])]


@dataclass(frozen=True)
class Adam(Algorithm):
    decoupled_decay: bool = False
    amsgrad: bool = False

    @property
    def slots(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.amsgrad]

    @property
    def native(self) -> NativeKernel | None:
        scalars = _native_scalars("beta1", "share1", "beta2", "share2", "eps", "rate", "shrink")
        return None if self.amsgrad else NativeKernel("AdamUpdate", scalars, (1, 2, 3))

    def scalars(self, group: Group, step: int, scale: float) -> dict[str, float]:
        scalars, correction1, root_correction2 = _moment_scalars(group, step, scale)
        shrink = 1 - group["lr"] * group["weight_decay"] * self.decoupled_decay
        rate = group["lr"] * root_correction2 / correction1
        if group.get("decay_after_update"):
            return {**scalars, "shrink": shrink, "rate": rate * shrink, "eps": group["eps"]}
        return {**scalars, "shrink": shrink, "rate": rate, "eps": group["eps"] * root_correction2}

    def update(self, op: Builder, k: Scalars, grad: ir.Value, *state: ir.Value) -> Sequence[ir.Value]:
        weight, first, second, *peak = state
        moments = _moments(op, k, grad, first, second)
        if self.amsgrad:
            moments.append(op.Max(peak[0], moments[1]))
        change = op.Mul(op.Div(moments[0], op.Add(op.Sqrt(moments[-1]), k["eps"])), k["rate"])
        return [op.Sub(op.Mul(weight, k["shrink"]) if self.decoupled_decay else weight, change), *moments]


@dataclass(frozen=True)
class Lamb(Algorithm):
    elementwise = False

    @property
    def slots(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    @property
    def native(self) -> NativeKernel | None:
        keys = "beta1", "share1", "beta2", "share2", "eps", "correction", "weight_decay", "lr", "ratio_min", "ratio_max"
        return NativeKernel("LambUpdate", _native_scalars(*keys), (1, 2, 3))

    def scalars(self, group: Group, step: int, scale: float) -> dict[str, float]:
        scalars, correction1, root_correction2 = _moment_scalars(group, step, scale)
        scalars |= {"correction": root_correction2 / correction1, "eps": group["eps"] * root_correction2}
        return scalars | {key: group[key] for key in ("lr", "weight_decay", "ratio_min", "ratio_max")}

    def update(self, op: Builder, k: Scalars, grad: ir.Value, *state: ir.Value) -> Sequence[ir.Value]:
        def is_finite(x: ir.Value) -> ir.Value:
            return op.Less(op.Abs(x), math.inf)

        weight, *old_moments = state
        moments = _moments(op, k, grad, *old_moments)
        normalized = op.Div(moments[0], op.Add(op.Sqrt(moments[1]), k["eps"]))
        direction = _blend(op, normalized, k["correction"], weight, k["weight_decay"])
        # An element whose direction is not finite, as 0/0 with no epsilon, is left alone.
        usable = is_finite(direction)
        direction = op.Where(usable, direction, 0.0)
        moments = [op.Where(usable, new, old) for new, old in zip(moments, old_moments, strict=True)]
        weight_norm, direction_norm = (op.ReduceL2(x, keepdims=0) for x in (weight, direction))
        ratio = op.Min(op.Max(op.Div(weight_norm, direction_norm), k["ratio_min"]), k["ratio_max"])
        ratio = op.Where(op.Equal(op.Min(weight_norm, direction_norm), 0.0), 1.0, ratio)
        moved = op.Sub(weight, op.Mul(direction, op.Mul(ratio, k["lr"])))
        return [op.Where(is_finite(moved), moved, weight), *moments]


@dataclass(frozen=True)
class RMSprop(Algorithm):
    momentum: bool = False
    centered: bool = False

    @property
    def slots(self) -> tuple[str, ...]:
        return ("square_avg",) + ("grad_avg",) * self.centered + ("momentum_buffer",) * self.momentum

    def scalars(self, group: Group, step: int, scale: float) -> dict[str, float]:
        share = 1 - group["alpha"]
        scalars = {"scale": scale, "share": share, "root_share": math.sqrt(share)}
        return scalars | {key: group[key] for key in ("lr", "alpha", "eps", "momentum")}

    def update(self, op: Builder, k: Scalars, grad: ir.Value, *state: ir.Value) -> Sequence[ir.Value]:
        grad = op.Mul(grad, k["scale"])
        variance = _mean_square(op, state[1], k["alpha"], grad, k["root_share"])
        slots = [variance]
        if self.centered:
            slots.append(_blend(op, state[2], k["alpha"], grad, k["share"]))
            variance = op.Sub(variance, op.Mul(slots[1], slots[1]))
        direction = op.Div(grad, op.Add(op.Sqrt(variance), k["eps"]))
        if self.momentum:
            direction = op.Add(op.Mul(state[-1], k["momentum"]), direction)
            slots.append(direction)
        return [op.Sub(state[0], op.Mul(direction, k["lr"])), *slots]


@dataclass(frozen=True)
class Adagrad(Algorithm):
    @property
    def slots(self) -> tuple[str, ...]:
        return ("sum",)

    def scalars(self, group: Group, step: int, scale: float) -> dict[str, float]:
        return {"scale": scale, "eps": group["eps"], "rate": group["lr"] / (1 + (step - 1) * group["lr_decay"])}

    def update(self, op: Builder, k: Scalars, grad: ir.Value, *state: ir.Value) -> Sequence[ir.Value]:
        weight, total = state
        grad = op.Mul(grad, k["scale"])
        total = op.Add(total, op.Mul(grad, grad))
        return [op.Sub(weight, op.Mul(op.Div(grad, op.Add(op.Sqrt(total), k["eps"])), k["rate"])), total]


@dataclass(frozen=True)
class Adadelta(Algorithm):
    @property
    def slots(self) -> tuple[str, ...]:
        return ("square_avg", "acc_delta")

    def scalars(self, group: Group, step: int, scale: float) -> dict[str, float]:
        return {"scale": scale, "root_share": math.sqrt(1 - group["rho"])} | {k: group[k] for k in ("lr", "rho", "eps")}

    def update(self, op: Builder, k: Scalars, grad: ir.Value, *state: ir.Value) -> Sequence[ir.Value]:
        weight, squares, deltas = state
        grad = op.Mul(grad, k["scale"])
        squares = _mean_square(op, squares, k["rho"], grad, k["root_share"])
        delta = op.Mul(op.Sqrt(op.Div(op.Add(deltas, k["eps"]), op.Add(squares, k["eps"]))), grad)
        deltas = _mean_square(op, deltas, k["rho"], delta, k["root_share"])
        return [op.Sub(weight, op.Mul(delta, k["lr"])), squares, deltas]
