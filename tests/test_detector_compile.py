"""`model.compile` gives one graph, which gives the eager results and is seldom rebuilt."""

import copy
import pickle

import pytest
import torch
from tiny_detectors import random_target, sample_the_first, tiny_detector, training_results


@pytest.fixture(autouse=True)
def forget_graphs():
    yield
    torch.compiler.reset()


def compile_counting(model, backend):
    """The list of the graphs that it has compiled."""
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    model.compile(backend=counting)
    return graphs


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        ("cascade_rcnn_codh", "aot_eager"),
        *((name, "eager") for name in ("libra_rcnn", "double_head_rcnn", "retinanet")),
        *((name, "eager") for name in ("fcos_ffad", "atss")),
    ],
)
def test_one_graph_trains_and_one_predicts(name, backend, monkeypatch):
    sample_the_first(monkeypatch)
    model = tiny_detector(name).double()
    eager, graphs = copy.deepcopy(model), compile_counting(model, backend)
    for widths, counts in [((128, 100), (3, 1)), ((110, 120), (0, 0)), ((128, 128), (2, 150))]:
        images = [torch.rand(3, 96, width, dtype=torch.float64) for width in widths]
        targets = [random_target(count) for count in counts]
        results = (training_results(each, images, targets) for each in (model, eager))
        torch.testing.assert_close(*results)
    assert len(graphs) == 1
    for width in (128, 101):
        images = [torch.rand(3, 96, width, dtype=torch.float64)]
        with torch.no_grad():
            torch.testing.assert_close(model.eval()(images), eager.eval()(images))
    assert len(graphs) == 2


def test_further_canvases_share_a_graph_and_give_the_eager_detections():
    model = tiny_detector("faster_rcnn", min_size=288, max_size=480).double().eval()
    eager, graphs = copy.deepcopy(model), compile_counting(model, "eager")
    for size in [(288, 288), (288, 350), (288, 470), (400, 288), (288, 288)]:
        images = [torch.rand(3, *size, dtype=torch.float64)]
        with torch.no_grad():
            torch.testing.assert_close(model(images), eager(images))
    assert len(graphs) == 2


def test_a_compiled_model_keeps_its_state_dict_and_its_copies_are_eager():
    model = tiny_detector("retinanet").eval()
    keys, graphs = list(model.state_dict()), compile_counting(model, "eager")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin([torch.rand(3, 96, 96)])
    assert list(model.state_dict()) == keys and not graphs
