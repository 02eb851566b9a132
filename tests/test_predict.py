"""What `predict` reads and keeps, and how `eval` takes its results."""

import json
import os
import signal

import pytest
from PIL import Image
from tiny_runs import command, detections, save_model, write_image, write_labels, write_set

from fastheads.training import inference


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pt"
    return "--checkpoint", save_model(path, ((0, "cat"), (1, "dog"), (2, "fox")))


@pytest.fixture
def predict(model, tmp_path):
    def run(*words, out="out"):
        command("predict", *words, *model, "--out", tmp_path / out)
        return detections(tmp_path / out)

    return run


def test_results_carry_the_files_ids(model, predict, tmp_path, capsys):
    image = write_image(tmp_path / "in/a.png")
    own = predict(image, out="own")
    best = [next(e["bbox"] for e in own if e["category_name"] == name) for name in ("dog", "cat")]
    labels = write_labels(tmp_path / "in/x.json", ["a.png"], best, ((0, "Dog"), (1, "cat")))
    theirs = predict(image, "--annotations", labels)
    ids = {"dog": 0, "cat": 1}
    assert [(e["category_id"], e["bbox"]) for e in theirs] == [
        (ids[e["category_name"]], e["bbox"]) for e in own if e["category_name"] in ids
    ]
    for source in (model, ("--detections", tmp_path / "out/detections.json")):
        capsys.readouterr()
        command("eval", "--json", "--annotations", labels, *source)
        assert json.loads(capsys.readouterr().out)["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"category_name": "dog"}, "is a 'dog' with the category_id 1, but .* that id is 'cat'"),
        ({"file_name": "x/cam2/0.png"}, r"with the image_id 0, but .* that id is 'cam1/0\.png'"),
        ({"file_name": "other.png"}, r"is in 'other\.png' with the image_id 0"),
        ({"bbox": [0.1, 0.1, 0.5, 0.5]}, "look like fractions"),
    ],
)
def test_eval_refuses_results_that_disagree_with_the_labels(tmp_path, fields, message):
    labels = write_labels(tmp_path / "x.json", ["cam1/0.png", "cam2/0.png"])
    entry = {"image_id": 0, "category_id": 1, "bbox": [8, 8, 30, 30], "score": 1}
    (tmp_path / "found.json").write_text(json.dumps([entry | fields]))
    with pytest.raises(SystemExit, match=message):
        command("eval", "--annotations", labels, "--detections", tmp_path / "found.json")


def test_predict_finds_images_as_eval_does(predict, tmp_path, caplog):
    labels = write_set(tmp_path / "in/x.json", ["cam1/0.png", "cam2/0.png"])
    write_image(tmp_path / "in/unlisted.png")
    found = predict(tmp_path / "in", "--annotations", labels)
    assert {(e["image_id"], e["file_name"][-10:]) for e in found} == {
        (0, "cam1/0.png"),
        (1, "cam2/0.png"),
    }
    assert "unlisted.png" in caplog.text
    alone = predict(tmp_path / "in/cam2/0.png", "--annotations", labels, out="alone")
    assert {entry["image_id"] for entry in alone} == {1}
    (tmp_path / "in/cam2/0.png").unlink()
    with pytest.raises(SystemExit, match=r"the image 'cam2/0\.png' is not under"):
        predict(tmp_path / "in", "--annotations", labels, out="refused")


def test_eval_says_when_an_image_has_more_boxes_than_its_limit(model, tmp_path, capsys):
    labels = write_set(tmp_path / "x.json", ["a.png"], [[8, 8, 30, 30]] * 101)
    command("eval", "--annotations", labels, *model)
    assert (
        "limit of 100 detections" in (said := capsys.readouterr().err) and "a.png has 101" in said
    )
    command("eval", "--annotations", labels, *model, "--max-detections", 101)
    assert "limit" not in capsys.readouterr().err


def test_an_image_too_long_for_a_jpeg_is_drawn_as_a_png(predict, tmp_path):
    assert predict(write_image(tmp_path / "long.png", (70_000, 30)))
    assert Image.open(tmp_path / "out/long.png").size == (70_000, 30)


def test_skipped_files_are_named_and_drawings_are_not_read(predict, tmp_path, caplog):
    write_image(tmp_path / "a.png")
    (tmp_path / "b.heic").write_text("?")
    assert predict(tmp_path, out="first") == predict(tmp_path, out="second")
    assert "b.heic" in caplog.text and "first/a.jpg" in caplog.text


def run_out_of_memory():
    raise MemoryError


@pytest.mark.parametrize(
    ("event", "status", "named", "kept"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGINT), 130, "c.png", "ab"),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), 143, "c.png", "ab"),
        (run_out_of_memory, "1 of 3 images", "b.png", "ac"),
    ],
    ids=["Ctrl-C", "SIGTERM", "failure"],
)
def test_what_was_found_is_kept(predict, tmp_path, monkeypatch, capsys, event, status, named, kept):
    for name in "abc":
        write_image(tmp_path / f"in/{name}.png")
    detect, events = inference.detect, iter([bool, event, bool])
    monkeypatch.setattr(inference, "detect", lambda *args: (next(events)(), detect(*args))[1])
    with pytest.raises(SystemExit, match=str(status)):
        predict(tmp_path / "in")
    assert {entry["file_name"][-5] for entry in detections(tmp_path / "out")} == set(kept)
    assert named in capsys.readouterr().err
