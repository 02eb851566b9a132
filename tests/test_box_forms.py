"""Boxes in the forms that labelling tools give them, and the formats that are not read."""

import json
import math

import numpy as np
import pytest
from pycocotools import mask as masks
from tiny_runs import command, write_labels, write_set

from fastheads.data.dataset import DetectionSet, usable
from fastheads.data.reading import read_annotations
from fastheads.inputs.errors import InputError


def read(folder, *boxes):
    path = write_labels(folder / "x.json", ["a.png"], boxes, width=128, height=96)
    return usable(read_annotations(path))


def runs(compressed):
    mask = np.zeros((96, 128), np.uint8, order="F")
    mask[45:55, 30:90] = 1
    if compressed:
        return {"size": [96, 128], "counts": masks.encode(mask)["counts"].decode()}
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0, append=1))
    return {"size": [96, 128], "counts": np.diff(edges, prepend=0).tolist()}


@pytest.mark.parametrize(
    "fields",
    [
        {"bbox": [55, 20, 10, 60], "attributes": {"rotation": 90.0}},
        {"bbox": [55, 20, 10, 60], "attributes": {"rotation": -270}},
        {"bbox": [30, 45, 60, 10], "attributes": {"rotation": 180, "outside": False}},
        {"bbox": [30, 45, 60, 10], "attributes": {"rotation": "left"}},
        {"bbox": [90, 55, -60, -10]},
        {"bbox": [30, 45, 90, 55], "bbox_mode": 0},
        {"bbox": [30, 45, 60, 10], "bbox_mode": 1},
        {"bbox": [0, 0, 0, 0], "segmentation": [[30, 45, 90, 50, 40, 55]]},
        {"segmentation": [30, 45, 90, 50, 40, 55]},
        {"segmentation": runs(False)},
        {"segmentation": runs(True)},
    ],
    ids=range(11),
)
def test_forms_of_one_box(tmp_path, fields):
    assert read(tmp_path, fields).boxes.tolist() == [[30, 45, 60, 10]]


@pytest.mark.parametrize("degrees", [30, 90, 135, 301.5])
def test_a_rotated_box_becomes_the_box_around_its_corners(tmp_path, degrees):
    turn = complex(math.cos(math.radians(degrees)), math.sin(math.radians(degrees)))
    corners = [60 + 50j + complex(x, y) * turn for x in (-30, 30) for y in (-5, 5)]
    xs, ys = [corner.real for corner in corners], [corner.imag for corner in corners]
    (box,) = read(tmp_path, {"bbox": [30, 45, 60, 10], "attributes": {"rotation": degrees}}).boxes
    assert box == pytest.approx([min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)])


def test_ignored_boxes_and_objects_that_left_the_frame_are_not_trained_on(tmp_path):
    boxes = [
        {"bbox": [1, 2, 9, 9], "ignore": 0},
        {"bbox": [20, 2, 9, 9], "ignore": True},
        {"bbox": [40, 2, 9, 9], "attributes": {"outside": True}},
    ]
    dataset = DetectionSet.read(write_set(tmp_path / "x.json", ["a.png"], boxes), None)
    assert dataset[0, False].boxes.tolist() == [[1, 2, 10, 11]]
    assert dataset.annotations.crowd.tolist() == [False, True]


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        ([[0.1, 0.2, 0.3, 0.4]], "look like fractions"),
        ([[0.5, 0.5, 1, 1], [0, 0, 1, 1]], "look like fractions"),
        ([[10, 10, 30, 30], [80, 10, 120, 40], [70, 60, 99, 90], [90, 5, 110, 20]], "like corners"),
        ([{"bbox": [0.1, 0.2, 0.3, 0.4], "bbox_mode": 2}], "has the bbox_mode 2"),
    ],
)
def test_other_conventions_are_refused(tmp_path, boxes, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, *boxes)


def test_fractions_are_found_in_part_of_a_file_and_by_inspect(tmp_path, capsys):
    path = write_labels(tmp_path / "x.json", ["a.png", "b.png"])
    contents = json.loads(path.read_text())
    for box, refused in (([0, 0, 1, 1], False), ([0.1, 0.2, 0.3, 0.4], True)):
        contents["annotations"][1]["bbox"] = box
        path.write_text(json.dumps(contents))
        command("inspect", path)
        assert ("look like fractions" in capsys.readouterr().out) == refused


def test_a_wheat_row_may_have_many_boxes(tmp_path):
    (tmp_path / "x.csv").write_text("image_name,BoxesString\na.png," + "100 200 300 400;" * 9000)
    assert read_annotations(tmp_path / "x.csv").boxes.tolist() == [[100, 200, 200, 200]] * 9000


@pytest.mark.parametrize(
    ("name", "text", "format"),
    [
        ("labels/a.txt", "0 0.5 0.5 0.25 0.125\n", "YOLO"),
        ("a.TXT", "\ufeff12 0.5 0.5 0.25 0.125\r\n", "YOLO"),
        ("data.yaml", "train: images\nnames:\n  0: cat\n", "YOLO"),
        ("Annotations/a.xml", '<?xml version="1.0"?>\n<annotation><object/>', "Pascal VOC"),
    ],
)
def test_other_formats_are_named(tmp_path, name, text, format):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(text)
    for path in (tmp_path / name, tmp_path):
        with pytest.raises(SystemExit, match=f"{format} format, which is not supported"):
            command("inspect", path)
