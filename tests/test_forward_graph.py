"""A module's forward graph survives a round trip through bytes, and compiling leaves it as it is."""

import collections
import dataclasses
from unittest import mock

import onnx_ir as ir
import pytest
import torch
import transformers as hf
from torch import nn

from ort_trainer import ORTTrainer
from ort_trainer._compile.step import compile_step
from ort_trainer._graph.forward import ForwardGraph
from ort_trainer._graph.target import Recompute, Target
from ort_trainer._torch import frontend
from tests.support import Lambda, assert_identical

Scores = collections.namedtuple("Scores", ["loss", "logits", "rows", "unit"])


def returning(wrap):
    """Returns a model with dropout, batch statistics and a branch on a size."""

    def forward(m, x):
        logits = m.layers(x)
        if x.shape[0] % 2:
            logits = logits[1:]
        return wrap(logits.square().mean(), logits)

    layers = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Dropout(0.5), nn.Linear(6, 3))
    return Lambda(forward, layers=layers)


def train(wrap, export_graph):
    """Returns the steps' results and the last state. The trainer gets its one graph from `export_graph`."""
    torch.manual_seed(0)
    model = returning(wrap)
    trainer = ORTTrainer(model, optim_config=torch.optim.AdamW(model.parameters()), options={"utils": {"seed": 1}})
    with mock.patch.object(frontend, "capture", side_effect=export_graph) as exports:
        results = [trainer.train_step(torch.randn(rows, 4)) for rows in (5, 9, 5)]
    exports.assert_called_once()
    return results, trainer.state_dict()


@dataclasses.dataclass
class Run:
    """A training run, with the graph that it has exported."""

    wrap: object
    graph: ForwardGraph = None

    def __post_init__(self):
        export_graph = frontend.capture

        def keep_graph(*arguments, **options):
            self.graph = export_graph(*arguments, **options)
            return self.graph

        self.results, self.state = train(self.wrap, keep_graph)


WRAPS = {
    "hugging face": lambda loss, logits: hf.modeling_outputs.SequenceClassifierOutput(loss=loss, logits=logits),
    "namedtuple": lambda loss, logits: Scores(loss, {"all": [logits, None]}, logits.shape[0], "nats"),
}


@pytest.fixture(scope="module", params=WRAPS)
def run(request):
    return Run(WRAPS[request.param])


def test_a_restored_graph_has_the_same_fields_and_bytes(run):
    restored = ForwardGraph.from_bytes(run.graph.to_bytes())
    assert dataclasses.replace(restored, source=run.graph.source) == run.graph
    assert restored.written
    assert restored.to_bytes() == run.graph.to_bytes()


def test_a_restored_graph_admits_the_same_sizes(run):
    guards = ForwardGraph.from_bytes(run.graph.to_bytes()).guards
    assert [rows for rows in range(4, 12) if guards.admit([(rows, 4)]) is not None] == [5, 7, 9, 11]
    assert guards.admit([(7, 5)]) is None


def test_a_restored_graph_trains_to_the_same_bits(run):
    results, state = train(run.wrap, lambda *_, **__: ForwardGraph.from_bytes(run.graph.to_bytes()))
    assert list(map(type, results)) == list(map(type, run.results))
    assert_identical(results, run.results)
    assert_identical(state, run.state)


def test_outputs_of_a_local_class_cannot_be_stored():
    @dataclasses.dataclass
    class Local:
        loss: torch.Tensor
        logits: torch.Tensor

    with pytest.raises(ValueError, match=r"No loaded module has the class .*<locals>\.Local"):
        Run(Local).graph.to_bytes()


@pytest.mark.parametrize(
    "target",
    [
        Target(),
        Target(native=True, contrib=True, threads=2),
        Target(cuda=True, contrib=True, half=ir.DataType.FLOAT16),
        Target(native=True, recompute=Recompute(gelu=True), exact_masks=True),
    ],
    ids=["standard", "native", "cuda", "recompute"],
)
def test_compiling_leaves_the_graph_unchanged(run, target):
    before = run.graph.to_bytes()
    assert compile_step(run.graph, target).trained
    assert run.graph.to_bytes() == before
