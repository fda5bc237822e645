"""What kind of thing each operator does, for every pass that treats a whole kind alike.

A pass that takes more or fewer operators than a trait says so where it uses it, as in `VIEWS | {"Cast"}`.
"""

# They read a tensor's shape, and none of its elements.
SIZE_READERS = frozenset({"Shape", "Size"})

# They keep the elements of their first input, in the same order.
VIEWS = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})
# They keep the elements of their first input, in any order.
REARRANGEMENTS = VIEWS | {"Transpose"}

# They combine the elements at equal positions of their inputs, which they broadcast.
ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
COMPARISONS = frozenset({"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"})

MATRIX_PRODUCTS = frozenset({"MatMul", "Gemm"})
GROUPED_PRODUCTS = frozenset({"GroupedGemm", "GroupedOuter"})
CONVOLUTIONS = frozenset({"Conv", "ConvTranspose"})
PRODUCTS = MATRIX_PRODUCTS | GROUPED_PRODUCTS | CONVOLUTIONS
RECURRENCES = frozenset({"LSTM", "GRU", "RNN"})
# They multiply activations by weights.
LAYERS = MATRIX_PRODUCTS | CONVOLUTIONS | RECURRENCES | {"Einsum"}

# They run subgraphs.
CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})

# They draw from a distribution that their attributes give.
NOISE_SOURCES = frozenset({"RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike"})
# They draw in every mode.
SAMPLERS = NOISE_SOURCES | {"Bernoulli", "Multinomial"}
# Two runs on the same inputs may differ.
RANDOM = SAMPLERS | {"Dropout"}

# The first input whose elements decide the size of a result. The inputs after it do too.
_FIRST_SIZING_INPUT = {
    **dict.fromkeys(("NonZero", "Unique", "NonMaxSuppression", "Range", "ConstantOfShape", "Loop", "If"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Pad", "Resize", "TopK", "Split", "SplitToSequence"), 1),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Compress", "OneHot", "SequenceAt", "CenterCropPad", "Col2Im"), 1),
    **dict.fromkeys(("DFT", "STFT", "AffineGrid"), 1),
    "MaxUnpool": 2,
}


def first_sizing_input(op_type: str) -> int | None:
    """Returns the position from which on the inputs' elements decide the size of a result, if any do."""
    return 1 if op_type.startswith("Reduce") else _FIRST_SIZING_INPUT.get(op_type)
