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
    ("name", "backend", "options"),
    [
        ("cascade_rcnn_codh", "aot_eager", {}),
        ("double_head_rcnn_codh", "eager", {"block": "inverted"}),
        *((name, "eager", {}) for name in ("libra_rcnn", "retinanet", "fcos_ffad", "atss")),
    ],
)
def test_one_graph_trains_and_one_predicts(name, backend, options, monkeypatch):
    sample_the_first(monkeypatch)
    model = tiny_detector(name, **options).double()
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


def test_a_shared_canvas_adds_no_anchors_to_the_loss(monkeypatch):
    """With maps that do not depend on the canvas, as those of convolutions and norms do."""
    model = tiny_detector("fcos")
    for tower in (model.head.cls_tower, model.head.reg_tower):
        torch.nn.init.zeros_(tower[-1][1].weight)
        torch.nn.init.zeros_(tower[-1][1].bias)
    images, targets = [torch.rand(3, 96, 128)], [random_target(3)]
    expected = model(images, targets)
    monkeypatch.setattr("fastheads.models.batch.shared_side", lambda side, *limits: side + 64)
    compile_counting(model, "eager")
    torch.testing.assert_close(model(images, targets), expected)


def test_it_trains_under_ddp(tmp_path, monkeypatch):
    """ATSS also shares its number of positives between the ranks, inside the graph."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model, images, targets = tiny_detector("atss"), [torch.rand(3, 96, 128)], [random_target(3)]
    expected = training_results(copy.deepcopy(model), images, targets)[:2]
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        compile_counting(model, "aot_eager")
        losses = torch.nn.parallel.DistributedDataParallel(model)(images, targets)
        sum(losses.values()).backward()
    finally:
        torch.distributed.destroy_process_group()
    gradients = {key: p.grad for key, p in model.named_parameters() if p.requires_grad}
    torch.testing.assert_close((losses, gradients), expected, rtol=1e-4, atol=1e-4)


def test_a_compiled_model_keeps_its_state_dict_and_its_copies_are_eager():
    model = tiny_detector("retinanet").eval()
    keys, graphs = list(model.state_dict()), compile_counting(model, "eager")
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin([torch.rand(3, 96, 96)])
    assert list(model.state_dict()) == keys and not graphs
