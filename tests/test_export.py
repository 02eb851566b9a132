"""`fastheads export`, and exporting the detectors and CODH's head from Python."""

import json

import onnx
import onnxruntime
import pytest
import torch
from tiny_detectors import assert_same_detections, tiny_detector
from tiny_runs import command

import fastheads
from fastheads import models
from fastheads.inputs.categories import Category
from fastheads.inputs.errors import InputError
from fastheads.training import exporting

DYNAMIC = torch.export.Dim.DYNAMIC


def run(path, *inputs):
    session = onnxruntime.InferenceSession(path)
    feed = {slot.name: x.numpy() for slot, x in zip(session.get_inputs(), inputs, strict=True)}
    return [torch.from_numpy(output) for output in session.run(None, feed)]


def assert_detects_alike(model, detect, sizes):
    for size in sizes:
        image = torch.rand(3, *size)
        found = dict(zip(("boxes", "labels", "scores"), detect(image), strict=True))
        with torch.no_grad():
            assert_same_detections([found], model([image]))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("export")
    model = tiny_detector("libra_rcnn_codh", 2, max_size=199, max_detections=20).eval()
    model.categories = [Category(7, "cat"), Category("x", "perro pequeño")]
    models.save(model, folder / "model.pt")
    command("export", "--checkpoint", folder / "model.pt", "--out", folder / "model.onnx")
    return model, folder / "model.onnx"


def test_the_file_takes_any_size(exported):
    model, path = exported
    sizes = [(96, 128), (301, 90), (40, 700), (50, 120), (7, 9)]
    assert_detects_alike(model, lambda image: run(path, image), sizes)


def test_the_file_describes_itself_and_has_only_standard_operators(exported):
    file = onnx.load(exported[1])
    onnx.checker.check_model(file)
    shapes = {
        slot.name: [dim.dim_param or dim.dim_value for dim in slot.type.tensor_type.shape.dim]
        for slot in (*file.graph.input, *file.graph.output)
    }
    count = ["detections"]
    assert shapes == {
        "image": [3, "height", "width"],
        **{"boxes": [*count, 4], "labels": count, "scores": count},
    }
    metadata = {entry.key: json.loads(entry.value) for entry in file.metadata_props}
    assert metadata["class_names"] == ["cat", "perro pequeño"] and metadata["class_ids"] == [7, "x"]
    assert {node.domain for node in file.graph.node} == {""}
    reductions = {a.s for node in file.graph.node for a in node.attribute if a.name == "reduction"}
    assert reductions <= {b"none"}
    assert fastheads.__path__[0].encode() not in exported[1].read_bytes()


def test_a_file_that_disagrees_is_not_written(exported, tmp_path, monkeypatch):
    path = exported[1]
    monkeypatch.setattr(exporting, "_as_onnx", lambda model: path.read_bytes())
    models.save(tiny_detector("libra_rcnn_codh", 2), tmp_path / "other.pt")
    (tmp_path / "model.onnx").write_text("an earlier export")
    with pytest.raises(SystemExit, match=r"ONNX Runtime lacks \d+ of the model's"):
        command("export", "--checkpoint", tmp_path / "other.pt", "--out", tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx").read_text() == "an earlier export"


def test_a_model_that_finds_nothing_is_checked_without_its_threshold(monkeypatch):
    thresholds = []

    def check(contents, model, sizes):
        thresholds.append(model.selection.score_threshold)
        if len(thresholds) == 2:
            raise InputError("they differ")
        return 0

    monkeypatch.setattr(exporting, "_as_onnx", lambda model: b"")
    monkeypatch.setattr(exporting, "check", check)
    with pytest.raises(InputError, match="they differ"):
        exporting.checked_onnx(tiny_detector("fcos", score_threshold=0.9))
    assert thresholds == [0.9, 0]


def test_it_overwrites_nothing_but_an_export(exported):
    checkpoint = exported[1].with_suffix(".pt")
    for out, message in [(checkpoint, "not an earlier export"), (checkpoint / "x", "cannot write")]:
        with pytest.raises(SystemExit, match=message):
            command("export", "--checkpoint", checkpoint, "--out", out)


def test_a_dense_detector_exports_from_python(tmp_path):
    model, path = tiny_detector("fcos", min_size=160, max_size=400).eval(), tmp_path / "model.onnx"
    shapes = ([{1: DYNAMIC, 2: DYNAMIC}],)
    program = torch.export.export(model, ([torch.rand(3, 50, 70)],), dynamic_shapes=shapes)
    fastheads.onnx.export(program, (), path, verbose=False)
    module, sizes = program.module(), [(96, 128), (333, 170)]
    assert_detects_alike(model, lambda image: list(module([image])[0].values()), sizes)
    assert_detects_alike(model, lambda image: run(path, image), sizes)


def test_the_head_exports_without_counts(tmp_path):
    head = fastheads.nn.CODHHead(4, (8,), 8).eval()

    def inputs(images, count):
        corners = 40 * torch.rand(count, 2)
        rois = torch.cat([torch.randint(images, (count, 1)), corners, corners + 20], 1)
        return torch.randn(images, 4, 8, 8), rois

    maps, rois = inputs(2, 5)
    shapes = [{0: DYNAMIC}], {0: DYNAMIC}
    fastheads.onnx.export(head, ([maps], rois), tmp_path / "head.onnx", dynamic_shapes=shapes)
    for maps, rois in (inputs(3, 11), inputs(4, 1)):
        expected = list(head([maps], rois))
        torch.testing.assert_close(run(tmp_path / "head.onnx", maps, rois), expected)


class FixesItsLength(torch.nn.Module):
    def forward(self, x):
        return x / len(x)


def test_an_export_that_would_bake_in_a_size_is_refused(tmp_path):
    path, shapes = tmp_path / "model.onnx", ({0: torch.export.Dim("length")},)
    with pytest.raises(RuntimeError, match="would bake in 1 of the 1 sizes"):
        fastheads.onnx.export(
            FixesItsLength().eval(), (torch.ones(5),), path, dynamic_shapes=shapes
        )
    with pytest.raises(RuntimeError, match="would bake in its example's size"):
        fastheads.onnx.export(tiny_detector("fcos"), ([torch.rand(3, 9, 9)],), path, dynamo=False)
    assert not path.exists()
