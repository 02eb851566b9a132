"""The defaults that `train` takes from its data and its weights, and faults in its options."""

import numpy as np
import pytest
import torch
import yaml
from tiny_runs import command, save_model, training, write_set
from torchvision.ops import box_iou

from fastheads import models
from fastheads.training import fitting, options

SMALL_BOXES = [[4, 4, 8, 8], [20, 6, 12, 10], [40, 20, 16, 16]]


def stored(folder):
    return yaml.safe_load((folder / "options.yaml").read_text())["model_options"]


@pytest.mark.parametrize(("name", "least_iou"), [("faster_rcnn", 0.3), ("retinanet", 0.4)])
def test_anchors_are_fitted_to_small_objects(tmp_path, capsys, name, least_iou):
    labels = write_set(tmp_path / "x.json", ["a.png"], SMALL_BOXES)
    command(*training(labels, tmp_path / "run", model=name))
    model = models.load(tmp_path / "run/last.pt")
    scale = model.config["anchor_scale"]
    assert f"anchor_scale={scale:g}" in capsys.readouterr().out
    assert stored(tmp_path / "run")["anchor_scale"] == scale
    grid = (model.rpn if name == "faster_rcnn" else model.head).grid
    anchors = grid([torch.empty(1, 1, -(-64 // s), -(-64 // s)) for s in grid.strides]).boxes
    corners = torch.tensor([[x, y, x + w, y + h] for x, y, w, h in SMALL_BOXES])
    assert box_iou(corners, anchors).amax(1).median() > least_iou


@pytest.mark.parametrize(
    ("sides", "labels", "trained", "expected"),
    [
        ([40, 100, 400], [0, 0, 0], False, 8),
        ([9] + [60] * 99, [0] * 100, False, 8),  # a stray box
        ([9] + [60] * 99, [1] + [0] * 99, False, 3),  # a rare class
        ([4, 5], [0, 0], False, 2),
        ([1000, 1300], [0, 0], False, 12),
        ([18] + [60] * 9, [0] * 10, True, 8),
        ([9, 12, 15], [0, 0, 0], True, 3),
    ],
)
def test_the_usual_scale_is_kept_while_it_serves(sides, labels, trained, expected):
    sides, labels = np.array(sides), np.array(labels)
    assert fitting.anchor_scale("faster_rcnn", sides, labels, 8, trained) == expected


def test_the_limit_is_fitted_to_dense_images_unless_it_is_set(tmp_path):
    labels = write_set(tmp_path / "x.json", ["a.png"], SMALL_BOXES[:1] * 190)
    command(*training(labels, tmp_path / "fitted"))
    assert models.load(tmp_path / "fitted/last.pt").selection.max_detections == 300
    command(*training(labels, tmp_path / "set", anchor_scale=6.5, max_detections=100))
    model = models.load(tmp_path / "set/last.pt")
    assert model.rpn.grid.scales == (6.5,) and model.selection.max_detections == 100


def test_the_coco_recipes_keep_the_papers_values():
    codh, ffad = (options.read_file(f"coco-{name}")["model_options"] for name in ("codh", "ffad"))
    assert codh == {"anchor_scale": 8, "max_detections": 100} and ffad == {"max_detections": 100}


def test_weights_bring_their_model_and_options(tmp_path, caplog):
    labels = write_set(tmp_path / "x.json", ["a.png"])
    start = save_model(tmp_path / "start.pt", anchor_scale=7, nms_threshold=0.4)
    words = "train", "--train", labels, "--weights", start, "--epochs", 1, "--lr", 0, "--out"
    command(*words, tmp_path / "same")
    before, after = models.load(start), models.load(tmp_path / "same/last.pt")
    assert after.config == before.config and "afresh" not in caplog.text
    torch.testing.assert_close(dict(after.named_parameters()), dict(before.named_parameters()))

    command(*words, tmp_path / "other", "--model", "atss", "--min-size", 40)
    config = models.load(tmp_path / "other/last.pt").config
    assert [config[key] for key in ("name", "channels", "min_size", "max_size")] == [
        "atss",
        8,
        40,
        64,
    ]


ALIASES = "a: &a0 [1, 1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("# lr: 0.1\n", "is empty"),
        (ALIASES, "with its aliases written out"),
        ("lr: &a [*a]", "with its aliases written out"),
        ("seed: 2024-13-45", "not valid YAML"),
        ("train: ''", "train must be text"),
    ],
    ids=range(6),
)
def test_a_faulty_file_of_options(tmp_path, text, message):
    (tmp_path / "x.yaml").write_text(text)
    with pytest.raises(SystemExit, match=message):
        command("train", "--config", tmp_path / "x.yaml")


def test_plain_aliases_and_quoted_numbers_work(tmp_path):
    (tmp_path / "x.yaml").write_text(
        "min_size: &side 640\nmax_size: *side\nmodel_options: {channels: '8'}"
    )
    read = options.read_file(tmp_path / "x.yaml")
    assert read["max_size"] == 640 and repr(read["model_options"]) == "{'channels': 8}"


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--config", ""], "'' is neither a file nor"),
        (["--backbone", "resnet18.nope"], r"no backbone 'resnet18\.nope'.*resnet18\.tv_in1k"),
        (["--set", "anchor_scale=0"], "anchor_scale must be above 0"),
        (["--black-level", 5], "--white-level must be given"),
    ],
)
def test_faulty_flags(tmp_path, more, message):
    with pytest.raises(SystemExit, match=message):
        command(*training(write_set(tmp_path / "x.json", ["a.png"]), tmp_path / "run", *more))
