"""Which file a name stands for, and which annotation file a folder does."""

import pytest
from tiny_runs import command, training, write_image, write_labels, write_set

from fastheads.data.dataset import DetectionSet
from fastheads.inputs.errors import InputError


def find(folder, names, files, images="."):
    for file in files:
        write_image(folder / file)
    paths = DetectionSet.read(write_labels(folder / "x.json", names), folder / images).paths
    return [str(path.relative_to(folder)) for path in paths]


@pytest.mark.parametrize(
    ("names", "files"),
    [
        (["cam1/0.png", "cam2/0.png"], ["cam1/0.png", "cam2/0.png"]),
        (["cam1/0.png", "cam2/0.png"], ["all/cam1/0.png", "all/cam2/0.png"]),
        (["D:\\x\\CAM1\\0.png", "/x/cam2/0.png"], ["cam1/0.png", "cam2/0.png"]),
        (["0.png", "sub/0.png"], ["0.png", "sub/0.png"]),
        (["images/1/0.png", "1.png"], ["images/0.png", "images/1.png"]),
        (["a/0.png", ".\\a\\0.png"], ["a/0.png", "a/0.png"]),
    ],
)
def test_each_name_gets_its_own_file(tmp_path, names, files):
    assert find(tmp_path, names, files) == files


@pytest.mark.parametrize(
    ("names", "files", "missing"),
    [
        (["cam1/0.png", "cam2/0.png"], ["cam1/0.png"], "cam2/0.png"),
        (["cam2/0.png", "cam1/0.png"], ["cam1/0.png"], "cam2/0.png"),
        (["cam2/0.png"], ["cam1/0.png"], "cam2/0.png"),
        (["day1/cam/0.png"], ["day2/cam/0.png"], "day1/cam/0.png"),
        (["/x/cam1/0.png", "/x/cam2/1.png"], ["cam1/0.png", "cam1/1.png"], "/x/cam2/1.png"),
        (["/x/0.png", "/y/0.png"], ["0.png"], "/x/0.png"),
        (["A.png", "a.png"], ["a.png"], "A.png"),
    ],
)
def test_a_missing_image_is_not_replaced_by_its_namesake(tmp_path, names, files, missing):
    with pytest.raises(InputError, match=f"the image '{missing}' is not under"):
        find(tmp_path, names, files)


def test_naming_a_renamed_folder_finds_its_images(tmp_path):
    assert find(tmp_path, ["old/0.png"], ["new/0.png"], images="new") == ["new/0.png"]


def test_validation_does_not_borrow_a_training_image(tmp_path):
    write_image(tmp_path / "0.png")
    train, val = (write_labels(tmp_path / f"{x}.json", [f"/{x}/0.png"]) for x in ("train", "val"))
    with pytest.raises(SystemExit, match=r"would both be .*0\.png"):
        command(*training(train, tmp_path / "run", "--val", val))


def test_a_folder_stands_for_its_one_annotation_file(tmp_path):
    (tmp_path / "annotations").mkdir()
    write_labels(tmp_path / "annotations/default.json", ["a.png"])
    image = write_image(tmp_path / "images/default/a.png")
    (tmp_path / "README.txt").write_text("Exported today")
    (tmp_path / "notes.json").write_text("{}")
    assert DetectionSet.read(tmp_path, None).paths == [image]
    write_set(tmp_path / "annotations/more.json", [])
    with pytest.raises(SystemExit, match=r"holds 2 annotation files.*default\.json or .*more"):
        command("inspect", tmp_path)
    with pytest.raises(SystemExit, match="holds no annotation file"):
        command("inspect", tmp_path / "images")
