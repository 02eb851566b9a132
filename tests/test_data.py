"""Annotation files and images as people export them."""

import json
import logging

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fastheads import cli
from fastheads.data import evaluation, images, reading
from fastheads.data.dataset import DetectionSet
from fastheads.data.loading import Loader
from fastheads.inputs.errors import InputError


def document():
    return {
        "images": [
            {"id": 1, "file_name": "a.png", "width": 40, "height": 30},
            {"id": 2, "file_name": "b.png", "width": 40, "height": 30},
        ],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
        "annotations": [
            {
                "id": 1,
                "image_id": 1,
                "category_id": 2,
                "bbox": [2, 3, 10, 20],
                "area": 200,
                "iscrowd": 0,
            },
            {
                "id": 2,
                "image_id": 2,
                "category_id": 1,
                "bbox": [5, 5, 30, 10],
                "area": 300,
                "iscrowd": 0,
            },
        ],
    }


@pytest.fixture
def write(tmp_path):
    for name in ("a.png", "b.png"):
        Image.new("RGB", (40, 30)).save(tmp_path / name)

    def write(contents, name="labels.json", encoding="utf-8"):
        text = contents if isinstance(contents, str) else json.dumps(contents)
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


@pytest.fixture
def command(capsys):
    def run(*arguments):
        cli.main([*map(str, arguments), "--json"])
        return json.loads(capsys.readouterr().out)

    return run


def targets(path):
    dataset = DetectionSet.read(path, None)
    return [
        (s.boxes.tolist(), s.labels.tolist())
        for s in (dataset[i, False] for i in range(len(dataset)))
    ]


CLEAN_TARGETS = [([[2, 3, 12, 23]], [1]), ([[5, 5, 35, 15]], [0])]


def perfect_detections(contents):
    return [
        {key: box[key] for key in ("image_id", "category_id", "bbox")} | {"score": 0.9}
        for box in contents["annotations"]
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_clean_file(write, encoding):
    assert targets(write(document(), encoding=encoding)) == CLEAN_TARGETS


def test_mirroring(write):
    assert DetectionSet.read(write(document()), None)[0, True].boxes.tolist() == [[28, 3, 38, 23]]


@pytest.mark.parametrize("absent", [True, False], ids=["absent", "null"])
def test_optional_fields(write, absent, command):
    contents = document()
    for kind, keys in (("images", ["width", "height"]), ("annotations", ["id", "area", "iscrowd"])):
        for record in contents[kind]:
            for key in keys:
                record.pop(key) if absent else record.update({key: None})
    assert targets(write(contents)) == CLEAN_TARGETS
    detections = write(perfect_detections(contents), "found.json")
    assert command("eval", "--annotations", write(contents), "--detections", detections)[
        "APs"
    ] == pytest.approx(1)


@pytest.mark.parametrize("ids", [(0, 1), (7, 1000), (2**40, 2**70), ("x", "007")], ids=str)
def test_ids_are_opaque(write, ids, command):
    contents = document()
    for kind in contents.values():
        for record in kind:
            record.update(
                {
                    key: ids[record[key] - 1]
                    for key in ("id", "image_id", "category_id")
                    if key in record
                }
            )
    path, detections = write(contents), write(perfect_detections(contents), "found.json")
    assert targets(path) == CLEAN_TARGETS
    assert command("inspect", path)["class_ids"] == list(ids)
    assert command("eval", "--annotations", path, "--detections", detections)[
        "AP"
    ] == pytest.approx(1)


def test_a_parent_without_boxes_is_not_a_class(write, command):
    contents = document()
    contents["categories"].insert(0, {"id": 0, "name": "cat", "supercategory": "none"})
    assert command("inspect", write(contents))["classes"] == ["cat", "cat", "dog"]  # merely unused
    for category in contents["categories"][1:]:
        category["supercategory"] = "cat"
    assert command("inspect", write(contents))["class_ids"] == [1, 2]
    assert targets(write(contents)) == CLEAN_TARGETS


def test_a_box_comes_from_its_polygon_if_need_be(write):
    contents = document()
    contents["annotations"][0] |= {"bbox": [], "segmentation": [[2, 3, 12, 9, 5, 23]]}
    assert targets(write(contents)) == CLEAN_TARGETS


def test_paths_from_other_machines(write, tmp_path):
    contents = document()
    (tmp_path / "deep/er").mkdir(parents=True)
    for name in ("a.png", "b.png"):
        (tmp_path / name).rename(tmp_path / "deep/er" / name)
    contents["images"][0]["file_name"] = "deep\\er\\a.png"
    for foreign in ("C:\\Users\\me\\B.PNG", "/data/upload/3/b.png", "../../b.png"):
        contents["images"][1]["file_name"] = foreign
        assert targets(write(contents)) == CLEAN_TARGETS
    Image.new("RGB", (40, 30)).save(tmp_path / "b.png")
    with pytest.raises(InputError, match=r"could be .*b\.png or .*b\.png"):
        targets(write(contents))


def test_faulty_boxes_are_dropped_or_clipped_with_one_warning(write, caplog, command):
    contents = document()
    for box in ([5, 5, 0, 9], [50, 5, 9, 9], [-4, 25, 10, 10], None):
        contents["annotations"].append({"image_id": 1, "category_id": 1, "bbox": box})
    contents["annotations"].append({"image_id": 9, "category_id": 1, "bbox": [1, 1, 2, 2]})
    contents["annotations"].append(
        {"image_id": 2, "category_id": 1, "bbox": [1, 1, 2, 2], "iscrowd": True}
    )
    with caplog.at_level(logging.WARNING):
        assert targets(write(contents)) == [
            ([[2, 3, 12, 23], [0, 25, 6, 30]], [1, 0]),
            CLEAN_TARGETS[1],
        ]
    (warning,) = caplog.messages
    assert "1 boxes dropped: zero size" in warning and "1 boxes clipped" in warning
    summary = command("inspect", write(contents))
    assert (summary["images"], summary["boxes"], summary["dropped_boxes"], summary["crowds"]) == (
        2,
        8,
        4,
        1,
    )


def test_a_file_of_crowds_says_so(write):
    contents = document()
    for record in contents["annotations"]:
        record["iscrowd"] = 1
    with pytest.raises(InputError, match=r"every annotation .* is a crowd"):
        targets(write(contents))


def test_a_missing_unreadable_or_resized_image_is_named(write, tmp_path):
    path = write(document())
    Image.new("RGB", (80, 60)).save(tmp_path / "b.png")
    with pytest.raises(InputError, match=r"b\.png is 80x60 when upright"):
        targets(path)
    (tmp_path / "b.png").write_text("not an image")
    with pytest.raises(InputError, match=r"cannot read the image .*b\.png"):
        targets(path)
    (tmp_path / "b.png").unlink()
    with pytest.raises(InputError, match=r"'b\.png' is not under"):
        targets(path)


def test_an_image_cut_short_is_named_from_a_worker(write, tmp_path):
    Image.effect_noise((40, 30), 60).save(tmp_path / "b.png")
    dataset = DetectionSet.read(write(document()), None)
    (tmp_path / "b.png").write_bytes((tmp_path / "b.png").read_bytes()[:200])
    with pytest.raises(InputError, match=r"^cannot read the image .*b\.png"):
        list(Loader(dataset, workers=1).read([[(0, False), (1, False)]]))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("CMYK", "jpg"), ("P", "gif"), ("RGBA", "png"), ("LA", "png")],
)
def test_image_modes(tmp_path, mode, suffix):
    Image.new("RGB", (6, 4), (102, 102, 102)).convert(mode).save(tmp_path / f"x.{suffix}")
    pixels = images.read_image(tmp_path / f"x.{suffix}")
    assert pixels.shape == (3, 4, 6) and (pixels.int() - 102).abs().max() <= 2


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_16_bit_images_are_rescaled(tmp_path, suffix):
    Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16)).save(tmp_path / f"x.{suffix}")
    assert images.read_image(tmp_path / f"x.{suffix}")[1].tolist() == [[0, 100, 255]]


def test_exif_rotation(tmp_path):
    image, exif = Image.new("RGB", (32, 16)), Image.Exif()
    image.paste("white", (0, 0, 16, 16))
    exif[0x0112] = 6  # the stored left edge is the top
    image.save(tmp_path / "x.jpg", exif=exif)
    pixels = images.read_image(tmp_path / "x.jpg")
    assert images.survey(tmp_path / "x.jpg").size == (16, 32) and pixels.shape == (3, 32, 16)
    assert pixels[:, :14].min() > 240 and pixels[:, 18:].max() < 15


def test_the_limits(write, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    monkeypatch.setattr(reading, "MAX_FILE_BYTES", 100)
    with pytest.raises(InputError, match="has over 1,000 pixels"):
        images.read_image(tmp_path / "a.png")
    with pytest.raises(InputError, match="is over the limit"):
        reading.read_annotations(write(document()))


WHEAT_2021 = (
    "image_name,BoxesString,domain\na.png,2 3 12 23;1 1 2 2,x\nb.png,no_box,x\na.png,5 5 35 15,y\n"
)


@pytest.mark.parametrize(
    "text",
    [
        WHEAT_2021,
        "\ufeff" + WHEAT_2021.replace("\n", "\r\n"),
        "Wheat, season 3\n\n" + WHEAT_2021.replace("x\n", "x\n,,\n\n"),
        WHEAT_2021.replace("image_name,BoxesString", "IMAGE_NAME, boxesstring"),
        WHEAT_2021.replace(",", "\t"),
        WHEAT_2021.replace("2 3 12 23;1 1 2 2", '"2 3 12 23;1 1 2 2"').replace(",", ";"),
    ],
    ids=["clean", "windows", "title and empty rows", "case", "tabs", "semicolons"],
)
def test_wheat_2021(write, text, caplog):
    expected = [([[2, 3, 12, 23], [1, 1, 2, 2]], [0, 0]), ([], []), ([[5, 5, 35, 15]], [0])]
    assert targets(write(text, "labels.CSV")) == expected
    assert "1 rows repeat an image's name" in caplog.text


def test_wheat_2020(write, tmp_path):
    Image.new("RGB", (40, 30)).save(tmp_path / "5e0747034.jpg")
    rows = [
        f'5e0747034,40,30,"[{box}]",usask_1' for box in ("2.0, 3.0, 10.0, 20.0", "5, 5, 30, 10")
    ]
    path = write("\n".join(["image_id,width,height,bbox,source", *rows]), "train.csv")
    assert reading.read_annotations(path).image_ids == ["5e0747034"]
    assert targets(path) == [([[2, 3, 12, 23], [5, 5, 35, 15]], [0, 0])]


def changed(kind, **fields):
    contents = document()
    contents[kind][1] |= fields
    return contents


@pytest.mark.parametrize(
    ("contents", "name", "message"),
    [
        ("", "x.json", "not valid JSON"),
        ('{"images": [', "x.json", "not valid JSON"),
        ("[" * 100_000, "x.json", "not valid JSON"),
        ([], "x.json", "not a COCO annotation file"),
        ({"images": []}, "x.json", "a list of objects for its categories"),
        (changed("images", id=1), "x.json", "two images have the id 1"),
        (changed("images", id=None), "x.json", r"images\[1\] needs a number or text"),
        (
            changed("annotations", bbox=[1, 2, 3]),
            "x.json",
            r"annotations\[1\].bbox must be 4 numbers",
        ),
        (changed("annotations", image_id=[1]), "x.json", "every image_id must be"),
        (WHEAT_2021 + "Total,,\n", "x.csv", "line 5: 'Total' has no boxes"),
        ("image_id;width;height;bbox\na;1.024;1.024;[]\n", "x.csv", "in whole pixels"),
        ("name,boxes\n", "x.csv", "no Global Wheat header"),
        (WHEAT_2021.replace("12 23", "12"), "x.csv", "line 2: expected 4 numbers"),
        (WHEAT_2021.replace(",", ";"), "x.csv", "line 2: more cells than the header"),
    ],
    ids=range(14),
)
def test_a_broken_file_gets_one_message(write, contents, name, message):
    with pytest.raises(SystemExit, match=message):
        cli.main(["inspect", str(write(contents, name))])


def crowded_scene(count):
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(0, 500, (count, 2)), rng.uniform(5, 150, (count, 2))]).round(1)
    records = [
        {
            "id": i + 1,
            "image_id": 9 - i % 3,
            "category_id": 1 + i % 2,
            "bbox": box,
            "area": box[2] * box[3],
            "iscrowd": int(i % 17 == 0),
        }
        for i, box in enumerate(boxes.tolist())
    ]
    contents = document() | {
        "images": [{"id": i, "file_name": f"{i}.png"} for i in (9, 7, 8)],
        "annotations": records,
    }
    found = perfect_detections(contents)
    for entry in found:
        entry["bbox"] = (entry["bbox"] + rng.normal(0, 2, 4)).tolist()
        entry["score"] = round(rng.random(), 1)  # many ties
    return contents, found


def test_the_twelve_figures_are_those_of_pycocotools(write, command):
    contents, found = crowded_scene(90)
    path = write(contents | {"info": {}})
    scores = command("eval", "--annotations", path, "--detections", write(found, "found.json"))
    truth = COCO(path)
    oracle = COCOeval(truth, truth.loadRes(found), "bbox")
    oracle.evaluate(), oracle.accumulate(), oracle.summarize()
    assert list(scores.values())[:12] == pytest.approx(oracle.stats.tolist())
    assert np.mean(list(scores["per_class"].values())) == pytest.approx(scores["AP"])


def test_dense_scenes_can_raise_the_limit(write, command):
    contents, _ = crowded_scene(900)
    arguments = (
        "eval",
        "--annotations",
        write(contents),
        "--detections",
        write(perfect_detections(contents), "found.json"),
    )
    assert command(*arguments)["AP"] < 0.8
    assert command(*arguments, "--max-detections", 300)["AR300"] == pytest.approx(1)


def test_no_detections_score_zero_and_foreign_ones_are_refused(write, command):
    arguments = "eval", "--annotations", write(document()), "--detections"
    assert command(*arguments, write([], "found.json"))["AP"] == 0
    with pytest.raises(SystemExit, match="detection 1 has the image_id 5"):
        command(
            *arguments, write(perfect_detections(changed("annotations", image_id=5)), "found.json")
        )


def test_classes_are_matched_by_name(write):
    trained_on = reading.read_annotations(write(document())).categories
    other = document() | {"categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "fox"}]}
    assert evaluation.label_map(trained_on, reading.read_annotations(write(other))).tolist() == [
        -1,
        0,
    ]
