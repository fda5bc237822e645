"""Declares each native kernel: the names and types of its inputs, attributes and outputs.

Lowering builds its nodes from this table, and the C files include the header that `c_header` makes of it. setup.py
runs this file before any dependency is installed, so it imports only the standard library.
"""

import enum
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple


class Input(NamedTuple):
    dtype: str = "FLOAT"  # as ONNX names it
    optional: bool = False  # C sees an empty tensor in its place


class Attribute(NamedTuple):
    kind: type[int] | type[float]
    default: float | None = None
    length: int = 0  # of a vector of integers; 0 for one number


class Group:
    """Named inputs and attributes, which C receives as one struct. Python names each of them without its group."""

    def __init__(self, struct: str, /, **fields: "Input | Attribute | Group") -> None:
        self.struct = struct
        self.fields = fields
        self.inputs = {name: field for _, name, field in self.leaves() if isinstance(field, Input)}
        self.attributes = {name: field for _, name, field in self.leaves() if isinstance(field, Attribute)}

    def leaves(self, prefix: str = "") -> Iterator[tuple[str, str, Input | Attribute]]:
        """Yields the path in C, the name and the declaration of each input and attribute."""
        for name, field in self.fields.items():
            if isinstance(field, Group):
                yield from field.leaves(f"{prefix}{name}.")
            else:
                yield prefix + name, name, field


class Kernel(Group):
    """An operator of the library. Its outputs are float32."""

    def __init__(self, name: str, outputs: tuple[str, ...] = ("y",), /, **fields: Input | Attribute | Group) -> None:
        super().__init__(f"{name}Args", **fields)
        self.name = name
        self.outputs = outputs


class MultiTensorKernel(Kernel):
    """Takes a vector of its `scalars`, if it has any, and then any number of rows of equally sized `operands`.

    Each row has an output for each operand that is `written`, which may be the same memory as that operand.
    """

    def __init__(
        self,
        name: str,
        outputs: tuple[str, ...] = (),
        *,
        operands: tuple[str, ...],
        written: tuple[str, ...] = (),
        scalars: tuple[str, ...] = (),
    ) -> None:
        super().__init__(name, outputs, **({"scalars": Input()} if scalars else {}))
        self.operands = operands
        self.written = written
        self.scalars = scalars


class Layout(enum.IntEnum):
    """How attention's queries, keys or values lie in memory."""

    HEADS_FIRST = 0  # [batch, heads, positions, features]
    POSITIONS_FIRST = 1  # [batch, positions, heads, features]
    JOINED = 2  # positions first, in one tensor that has the heads of all three in turn
    SEQUENCE_FIRST = 3  # [positions, batch, heads, features]
    JOINED_SEQUENCE_FIRST = 4


class Reduction(enum.IntEnum):
    NONE = 0
    MEAN = 1
    SUM = 2


class Cell(enum.IntEnum):
    LSTM = 0
    GRU = 1
    TANH = 2
    RELU = 3


class GateCurve(enum.IntEnum):
    SILU = 0
    GELU = 1
    TANH_GELU = 2


class FactorPlace(enum.IntEnum):
    """Where a gated unit finds the factor of its activation."""

    APART = 0  # in an input of its own, if there is one
    FIRST_HALF = 1  # of the last axis of x
    SECOND_HALF = 2


class Activation(enum.IntEnum):
    NONE = 0
    RELU = 1
    HARDTANH = 2
    CLIP = 3  # as HARDTANH, but the bounds themselves pass the gradient
    LEAKY_RELU = 4
    HARDSWISH = 5
    SILU = 6
    GELU = 7
    TANH_GELU = 8


class Combination(enum.IntEnum):
    """How a scatter joins an update with what is there."""

    NONE = 0
    ADD = 1
    MUL = 2
    MAX = 3
    MIN = 4


class Interpolation(enum.IntEnum):
    """Along each axis, a point has 2 to the power of this many neighbours."""

    NEAREST = 0
    LINEAR = 1
    CUBIC = 2


class Padding(enum.IntEnum):
    """What a point of a grid finds outside the image."""

    ZEROS = 0
    BORDER = 1
    REFLECTION = 2


class Operation(enum.IntEnum):
    """The instructions of a formula. An operand is the position of an earlier one, except for the first two."""

    INPUT = 0  # the tensor of this number, counted on through the masks
    CONSTANT = enum.auto()  # the float with these bits
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    LESS = enum.auto()
    AT_MOST = enum.auto()
    EQUAL = enum.auto()
    NEGATE = enum.auto()
    ABSOLUTE = enum.auto()
    ROOT = enum.auto()
    EXP = enum.auto()
    EXP_MINUS_ONE = enum.auto()
    SOFTPLUS = enum.auto()
    SELECT = enum.auto()


SPATIAL_AXES = 3
FORMULA_TENSORS = 6
FORMULA_MASKS = 2
FORMULA_LENGTH = 64
EITHER_FLOAT = "FLOAT_OR_BFLOAT16"  # the type of an input that C reads in both

_TENSOR = Input()
_OPTIONAL = Input(optional=True)
_INDICES = Input("INT64")
_WEIGHT = Input(EITHER_FLOAT)
_INT = Attribute(int)
_FLOAT = Attribute(float)
_FLAG = Attribute(int, default=0)
_PER_AXIS = Attribute(int, length=SPATIAL_AXES)

# Applied to the first output: it adds `addend`, applies ReLU, and zeroes the elements where `gate` is not positive.
EPILOGUE = Group("EpilogueArgs", addend=_OPTIONAL, gate=_OPTIONAL, relu=_FLAG)
_DRAWS = Group(
    "DrawsArgs",
    noise_keys=Input("UINT64", optional=True),  # of every site
    site=Attribute(int, default=0),
    threshold=Attribute(int, default=0),  # the least draw that keeps an element
    kept_scale=Attribute(float, default=1),
)
_WINDOW = Group(
    "Window", kernel=_PER_AXIS, strides=_PER_AXIS, dilations=_PER_AXIS, pads_before=_PER_AXIS, pads_after=_PER_AXIS
)
_LAYER = Group("LayerArgs", groups=_INT, window=_WINDOW, bfloat16=_FLAG)
# Applied to `x`, whose channels come last: activation((x - mean) / sqrt(variance + epsilon) * scale + shift).
NORM = Group(
    "NormArgs",
    scale=_OPTIONAL,  # this and the shift are for each channel, or for each channel of each sample
    shift=_OPTIONAL,
    mean=_OPTIONAL,  # this and the variance are for each channel, or for each group of each sample
    variance=_OPTIONAL,
    norm_groups=Attribute(int, default=0),
    epsilon=Attribute(float, default=0),
    activation=Attribute(int, default=Activation.NONE),
    low=Attribute(float, default=0),  # or the slope of a leaky ReLU
    high=Attribute(float, default=0),
)
_LABELS = Group("LabelArgs", labels=_INDICES, ignore_index=_INT, reduction=_INT)
_LOSS = Group("LossArgs", logits=_TENSOR, targets=_LABELS)
_HEADS = Group(
    "HeadsArgs",
    q=_TENSOR,
    k=_TENSOR,
    v=_TENSOR,
    mask=_OPTIONAL,  # added to the scaled scores
    key_ranges=_OPTIONAL,  # of the mask
    fill=Attribute(float, default=0),  # unless it is 0, a score whose mask is plus infinity becomes this
    row_factors=_OPTIONAL,  # each multiplies one row of the result
    draws=_DRAWS,
    q_layout=_INT,
    k_layout=_INT,
    v_layout=_INT,
    scale=_FLOAT,
    cap=Attribute(float, default=0),  # unless it is 0, a scaled score becomes cap * tanh(score / cap)
    bfloat16=_FLAG,
)
_RMS = Group("RmsArgs", x=_TENSOR, scale=_TENSOR, epsilon=_FLOAT)
_UNIT = Group(
    "UnitArgs",
    x=_TENSOR,
    factor=_OPTIONAL,
    curve=_INT,
    steepness=Attribute(float, default=1),  # of SiLU's sigmoid
    factor_place=Attribute(int, default=FactorPlace.APART),
)
_CELL = Group("CellArgs", weight=_TENSOR, first_cell=_OPTIONAL, cell=_INT, reverse=_FLAG)
_TAPS = Group("TapsArgs", sources=_INDICES, weights=_OPTIONAL, axis=_INT)
_SAMPLING = Group("SamplingArgs", image=_TENSOR, grid=_TENSOR, mode=_INT, padding=_INT, aligns_corners=_FLAG)

_SCALING = ("raw_scale", "coupled_decay")  # an update first takes grad * raw_scale + weight * coupled_decay
_MOMENTS = ("beta1", "share1", "beta2", "share2", "eps")
_WITH_MOMENTS = ("weight", "exp_avg", "exp_avg_sq")
_NORMALIZED = ("y", "mean", "inverse_deviation")
_NORM_GRADS = ("grad_x", "grad_scale", "grad_bias")


def _tensors(*names: str) -> dict[str, Input]:
    return dict.fromkeys(names, _TENSOR)


_ROWS = [
    Kernel(
        "Gemm",
        left=_TENSOR,
        right=_WEIGHT,
        bias=_OPTIONAL,
        live_rows=_OPTIONAL,  # a flag for each row of `left`
        flip_left=_FLAG,
        flip_right=_FLAG,
        bfloat16=_FLAG,  # rounds the factors and their product
        rounds_bias=_FLAG,  # the bias too, which then counts to that product
        keeps_sums=_FLAG,  # only the factors round
        epilogue=EPILOGUE,
    ),
    Kernel(
        "GroupedGemm",
        x=_TENSOR,
        weights=_WEIGHT,
        ends=_INDICES,
        live_rows=_OPTIONAL,
        flip_weights=_FLAG,
        bfloat16=_FLAG,
    ),
    Kernel("GroupedOuter", left=_TENSOR, right=_TENSOR, ends=_INDICES, live_rows=_OPTIONAL, bfloat16=_FLAG),
    Kernel("ColumnSums", ("sums", "live_rows"), x=_TENSOR, skips_sums=_FLAG),
    # From here to the pools, activations have their channels last, unless a flag says otherwise.
    # Weights and `x_shape` are as in ONNX.
    Kernel(
        "Conv",
        ("y", "mean", "variance"),
        x=_TENSOR,
        weight=_TENSOR,
        bias=_OPTIONAL,
        layer=_LAYER,
        norm=NORM,
        epilogue=EPILOGUE,
        measures=_FLAG,  # gives the statistics of each channel of y
        is_standardized=_FLAG,  # y is read only to have its mean taken off, so its zeros need not be exact
    ),
    Kernel(
        "ConvInputGrad",
        ("grad_x",),
        grad=_TENSOR,
        weight=_TENSOR,
        x_shape=_INDICES,
        bias=_OPTIONAL,  # for a transposed convolution
        is_forward=_FLAG,  # it is one, and its zeros must be exact
        layer=_LAYER,
        epilogue=EPILOGUE,
    ),
    Kernel("ConvWeightGrad", ("grad_weight",), grad=_TENSOR, x=_TENSOR, layer=_LAYER, norm=NORM),
    Kernel("ChannelStatistics", ("mean", "variance"), x=_TENSOR, norm_groups=_INT, channels_first=_FLAG),
    Kernel("Normalize", x=_TENSOR, norm=NORM, channels_first=_FLAG, epilogue=EPILOGUE),
    Kernel(
        "NormalizeGrad",
        ("grad_x", "grad_scale", "grad_shift"),
        grad=_TENSOR,
        x=_TENSOR,
        norm=NORM,
        channels_first=_FLAG,
        own_statistics=_FLAG,  # they are those of x, and the gradient passes through them
        sums_factors=_FLAG,  # with neither flag, the only output is grad_x
        epilogue=EPILOGUE,
    ),
    Kernel("MaxPool", x=_TENSOR, window=_WINDOW, channels_first=_FLAG, ceil_mode=_FLAG),
    Kernel("MaxPoolGrad", ("grad_x",), grad=_TENSOR, x=_TENSOR, y=_TENSOR, window=_WINDOW, channels_first=_FLAG),
    Kernel("AveragePool", x=_TENSOR, window=_WINDOW, channels_first=_FLAG, ceil_mode=_FLAG, counts_pads=_FLAG),
    Kernel(
        "AveragePoolGrad",
        ("grad_x",),
        grad=_TENSOR,
        x_shape=_INDICES,
        window=_WINDOW,
        channels_first=_FLAG,
        counts_pads=_FLAG,
    ),
    Kernel("GatherGrad", ("grad_x",), grad=_TENSOR, indices=_INDICES, x_shape=_INDICES, start=_OPTIONAL, axis=_INT),
    Kernel("Attention", ("y", "statistics"), heads=_HEADS, live_rows=_OPTIONAL),
    Kernel(
        "AttentionGrad",
        ("grad_q", "grad_k", "grad_v", "grad_mask"),
        heads=_HEADS,
        **_tensors("grad", "y", "statistics"),
        learns_mask=_FLAG,
    ),
    Kernel("Rotary", **_tensors("x", "cos", "sin"), is_interleaved=_FLAG),
    Kernel("RmsNorm", norm=_RMS),
    Kernel("RmsNormGrad", _NORM_GRADS[:2], grad=_TENSOR, norm=_RMS, learns_scale=_FLAG, epilogue=EPILOGUE),
    Kernel("GatedUnit", unit=_UNIT),
    Kernel("GatedUnitGrad", ("grad_x", "grad_factor"), grad=_TENSOR, unit=_UNIT),
    Kernel("KeyRanges", ("key_ranges",), mask=_TENSOR, fill=Attribute(float, default=0), skips_blind_rows=_FLAG),
    Kernel("VisibleKeys", ("live_rows",), key_ranges=_TENSOR, sizes=_INDICES, live_queries=_OPTIONAL),
    Kernel(
        "Recurrence",
        ("states", "last_hidden", "last_cell", "gates", "memory", "previous"),
        projected=_TENSOR,
        layer=_CELL,
        first_hidden=_TENSOR,
        bias=_TENSOR,
    ),
    Kernel(
        "RecurrenceGrad",
        ("grad_projected", "grad_first_hidden", "grad_first_cell", "grad_recurrent"),
        gates=_TENSOR,
        layer=_CELL,
        **_tensors("memory", "previous", "grad_states", "grad_last_hidden"),
        grad_last_cell=_OPTIONAL,
    ),
    Kernel("Gelu", x=_TENSOR, uses_tanh=_FLAG),
    Kernel("GeluGrad", ("grad_x",), grad=_TENSOR, x=_TENSOR, uses_tanh=_FLAG),
    Kernel("GeluAndGrad", ("grad_x", "y"), grad=_TENSOR, x=_TENSOR, uses_tanh=_FLAG),
    Kernel("ReluGrad", ("grad_x",), grad=_TENSOR, y=_TENSOR),
    Kernel("SoftmaxGrad", ("grad_x",), grad=_TENSOR, y=_TENSOR),
    Kernel("Dropout", x=_TENSOR, draws=_DRAWS, epilogue=EPILOGUE),
    Kernel("MaskedFill", x=_TENSOR, mask=Input("BOOL"), fill=_TENSOR, keep_where=_INT),
    Kernel("LayerNorm", _NORMALIZED, x=_TENSOR, scale=_TENSOR, bias=_OPTIONAL, axis=_INT, epsilon=_FLOAT),
    Kernel("LayerNormGrad", _NORM_GRADS, **_tensors("grad", "x", "scale", *_NORMALIZED[1:]), epilogue=EPILOGUE),
    Kernel(
        "LayerNormAndGrad",
        (*_NORM_GRADS, "y"),
        **_tensors("grad", "x", "scale", *_NORMALIZED[1:]),
        bias=_OPTIONAL,
        epilogue=EPILOGUE,
    ),
    Kernel("CrossEntropy", ("loss", "statistics"), loss=_LOSS),
    Kernel("CrossEntropyGrad", ("grad_logits",), loss=_LOSS, statistics=_TENSOR, grad=_TENSOR),
    Kernel(
        "ProjectedLoss",
        ("loss", "logits", "grad_x", "grad_weight", "grad_bias", "scratch"),
        x=_TENSOR,
        weight=_WEIGHT,
        targets=_LABELS,  # one for each row of `x`
        live_rows=_TENSOR,
        bias=_OPTIONAL,
        grad=_OPTIONAL,  # of the loss
        logits_shape=Input("INT64", optional=True),  # without it, the logits are never made
        wants_logits=_OPTIONAL,  # a flag. Without it, they always are
        **dict.fromkeys(("flip_weight", "needs_grad_x", "needs_grad_weight", "needs_grad_bias"), _FLAG),
        bfloat16=_FLAG,  # all three as for Gemm
        rounds_bias=_FLAG,
        keeps_sums=_FLAG,
    ),
    Kernel(
        "Formula",
        program=_INDICES,
        **{f"x{index}": _OPTIONAL for index in range(FORMULA_TENSORS)},
        **{f"mask{index}": Input("BOOL", optional=True) for index in range(FORMULA_MASKS)},
    ),
    Kernel("Permute", x=_TENSOR, order=_INDICES),
    Kernel("AxisSoftmax", x=_TENSOR, axis=_INT, takes_log=_FLAG),
    Kernel("Resample", x=_TENSOR, taps=_TAPS),
    Kernel("ResampleGrad", ("grad_x",), grad=_TENSOR, length=_INDICES, taps=_TAPS),
    Kernel("Scatter", data=_TENSOR, indices=_INDICES, updates=_TENSOR, axis=_INT, combination=_INT),
    Kernel("Repeat", x=_TENSOR, shape=_INDICES),
    Kernel("PixelSample", sampling=_SAMPLING),
    Kernel("PixelSampleImageGrad", ("grad_image",), grad=_TENSOR, sampling=_SAMPLING),
    Kernel("PixelSampleGridGrad", ("grad_grid",), grad=_TENSOR, sampling=_SAMPLING),
    Kernel("Distances", left=_TENSOR, right=_TENSOR),
    Kernel("DistancesGrad", ("grad_x",), **_tensors("grad", "left", "right", "y"), is_for_left=_FLAG),
    MultiTensorKernel("SquaredNorm", ("total",), operands=("x",)),
    MultiTensorKernel("Accumulate", operands=("sum", "grad"), written=("sum",)),
    MultiTensorKernel("PlainSgdUpdate", operands=("grad", "weight"), written=("weight",), scalars=(*_SCALING, "rate")),
    MultiTensorKernel(
        "SgdUpdate",
        operands=("grad", "weight", "momentum_buffer"),
        written=("weight", "momentum_buffer"),
        scalars=(*_SCALING, "momentum", "share", "scale", "rate", "nesterov"),
    ),
    MultiTensorKernel(
        "AdamUpdate",
        operands=("grad", *_WITH_MOMENTS),
        written=_WITH_MOMENTS,
        scalars=(*_SCALING, *_MOMENTS, "rate", "shrink"),
    ),
    MultiTensorKernel(
        "LambUpdate",
        operands=("grad", *_WITH_MOMENTS),
        written=_WITH_MOMENTS,
        scalars=(*_SCALING, *_MOMENTS, "correction", "weight_decay", "lr", "ratio_min", "ratio_max"),
    ),
]

KERNELS: Mapping[str, Kernel] = {kernel.name: kernel for kernel in _ROWS}
MULTI_TENSOR_KERNELS = {kernel.name: kernel for kernel in _ROWS if isinstance(kernel, MultiTensorKernel)}


def c_header() -> str:
    """Returns the text of table.h."""
    lines = ["/* Generated from table.py. */", f"enum {{ SPATIAL = {SPATIAL_AXES} }};"]
    lines.append(f"enum {{ {FORMULA_TENSORS = }, {FORMULA_MASKS = }, {FORMULA_LENGTH = } }};")
    enums = (
        Layout,
        Reduction,
        Cell,
        GateCurve,
        FactorPlace,
        Activation,
        Combination,
        Interpolation,
        Padding,
        Operation,
    )
    lines += [_c_enum(choices.__name__, tuple(choices.__members__)) for choices in enums]
    lines += dict.fromkeys(struct for kernel in _ROWS for struct in _c_structs(kernel))
    for kernel in _ROWS:
        lines += _c_declarations(kernel)
    lines.append("#define KERNELS(X) " + " ".join(f"X({name}, {_snake_case(name)})" for name in KERNELS))
    return "\n".join(lines) + "\n"


def _snake_case(name: str) -> str:
    return re.sub("(?<=.)([A-Z])", r"_\1", name).lower()


def _c_enum(owner: str, names: tuple[str, ...]) -> str:
    constants = [f"{_snake_case(owner)}_{name}".upper() for name in names]
    return f"enum {{ {', '.join(constants)} }};" if names else ""


def _c_structs(group: Group) -> Iterator[str]:
    """Yields the group's struct, after those that it contains."""
    members = []
    for name, field in group.fields.items():
        if isinstance(field, Group):
            yield from _c_structs(field)
            members.append(f"{field.struct} {name};")
        elif isinstance(field, Input):
            members.append(f"const Tensor *{name};")
        elif field.kind is float:
            members.append(f"float {name};")
        else:
            members.append(f"int64_t {name}[{field.length}];" if field.length else f"int64_t {name};")
    yield f"typedef struct {{ {' '.join(members)} }} {group.struct};"


def _c_declarations(kernel: Kernel) -> Iterator[str]:
    """Yields the kernel's function, the positions of its outputs and operands, and its Signature for library.c."""
    stem = _snake_case(kernel.name)
    yield f"const char *{stem}_kernel(Call *, const {kernel.struct} *);"
    yield _c_enum(kernel.name, kernel.outputs)
    paths = {name: path for path, name, _ in kernel.leaves()}
    fields = [_c_field(kernel, paths[name], name, field) for name, field in (kernel.inputs | kernel.attributes).items()]
    counts = f"{len(kernel.inputs)}, {len(kernel.attributes)}, {int(isinstance(kernel, MultiTensorKernel))}"
    yield f"#define {stem}_signature {{(const Field[]){{{''.join(fields)}{{0}}}}, {counts}}}"
    if isinstance(kernel, MultiTensorKernel):
        yield _c_enum(kernel.name, kernel.operands)
        yield f"typedef struct {{ {' '.join(f'float {name};' for name in kernel.scalars)} }} {kernel.name}Scalars;"
        written = sum(1 << kernel.operands.index(name) for name in kernel.written)
        yield f"#define {stem.upper()}_ROWS ((RowLayout){{{len(kernel.scalars)}, {len(kernel.operands)}, {written}}})"


def _c_field(kernel: Kernel, path: str, name: str, field: Input | Attribute) -> str:
    offset = f"offsetof({kernel.struct}, {path})"
    if isinstance(field, Input):
        return f"{{{offset}, TYPE_{field.dtype}}}, "
    dtype = "FLOAT" if field.kind is float else "INT64"
    return f'{{{offset}, TYPE_{dtype}, "{name}", {field.length}}}, '


if __name__ == "__main__":
    print(c_header(), end="")
