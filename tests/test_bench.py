import json

import pytest
import timm
from PIL import Image

import cases
from fastheads import cli, ops
from fastheads.bench import suite

TINY = ["bench", "--size", "tiny", "--device", "cpu", "--skip", "torch.compile"]


def test_info(capsys):
    cli.main(["info"])
    printed = capsys.readouterr().out
    assert all(f"{name} back end" in printed for name in ("cpu", "cuda", "triton", "reference"))
    assert "instruction set" in printed


def test_every_peer_computes_the_same_thing(tmp_path, capsys):
    cli.main([*TINY, "--json", f"{tmp_path}/out.json", "--chart", f"{tmp_path}/out.PNG"])
    results = json.loads((tmp_path / "out.json").read_text())
    assert [case["op"] for case in results["cases"][::2]] == cases.OPS
    for case in results["cases"]:
        assert not case["skipped"] and {row["role"] for row in case["rows"]} == {
            "ours",
            "peer",
            "floor",
        }
        assert all(row["agrees"] and row["ms"] > 0 for row in case["rows"]), case
    assert "torchvision" in capsys.readouterr().out
    assert Image.open(tmp_path / "out.PNG").width > 500


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(ops, "afe", lambda x, **_: x + 1)
    with pytest.raises(suite.WrongResult, match="fastheads is off by"):
        cli.main([*TINY, "--ops", "afe"])


def test_features_from_a_photograph(monkeypatch, capsys):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **_: create(name, features_only=True))
    cli.main([*TINY, "--quick", "--ops", "roi_align", "ccr", "--sample-image"])
    assert "grace_hopper.jpg through resnet18" in capsys.readouterr().out


def test_without_a_network(monkeypatch, tmp_path, capsys):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(timm, "create_model", offline)
    cli.main([*TINY, "--quick", "--ops", "afe", "--sample-image"])
    assert "using random features instead" in capsys.readouterr().err
    Image.new("RGB", (8, 8)).save(tmp_path / "own.png")
    with pytest.raises(SystemExit, match="cannot download the weights"):
        cli.main([*TINY, "--image", f"{tmp_path}/own.png"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--image", __file__], "cannot read the image"),
        (["--json", "/no/such/folder/out.json"], "its folder does not exist"),
        (["--chart", "out.doc"], "must end in .png"),
        (["--device", "abacus"], "cannot use the device"),
        (["--graph"], "needs a GPU"),
    ],
)
def test_bad_options_fail_before_the_run(options, message):
    with pytest.raises(SystemExit, match=message):
        cli.main([*TINY, *options])


@pytest.mark.parametrize(("name", "count"), [("papers", 6), ("drop-in", 4)])
def test_the_model_suites(name, count, tmp_path):
    cli.main([*TINY, "--suite", name, "--json", f"{tmp_path}/out.json"])
    results = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert len(results) == count
    assert all(
        not case["skipped"] and all(row["agrees"] for row in case["rows"]) for case in results
    )
