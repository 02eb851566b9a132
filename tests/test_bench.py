import json
import re

import pytest
import timm
import torch
from PIL import Image

import cases
from fastheads import cli, ops
from fastheads.bench import suite
from fastheads.bench.sweep import shapes, timing
from fastheads.ops import direct

OPS = [*cases.OPS, "nms"]
TINY = ["bench", "--size", "tiny", "--device", "cpu", "--skip", "torch.compile"]


def test_info(capsys):
    cli.main(["info"])
    printed = capsys.readouterr().out
    assert all(f"{name} back end" in printed for name in ("cpu", "cuda", "triton", "reference"))
    assert "instruction set" in printed


def test_every_peer_computes_the_same_thing(tmp_path, capsys):
    cli.main([*TINY, "--json", f"{tmp_path}/out.json", "--chart", f"{tmp_path}/out.PNG"])
    results = json.loads((tmp_path / "out.json").read_text())
    assert [case["op"] for case in results["cases"][::2]] == OPS
    for case in results["cases"]:
        roles = {"ours", "peer"} if case["op"] == "nms" else {"ours", "peer", "floor"}
        assert not case["skipped"] and {row["role"] for row in case["rows"]} == roles
        assert all(row["ms"] > 0 for row in case["rows"])
        assert all(row["agrees"] for row in case["rows"] if row["role"] != "floor"), case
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
        (["--seed", "3"], "need --sweep"),
        (["--sweep"], "does not take --skip"),
    ],
)
def test_bad_options_fail_before_the_run(options, message):
    with pytest.raises(SystemExit, match=message):
        cli.main([*TINY, *options])


@pytest.mark.parametrize(
    ("name", "agree"), [("papers", [True] * 4 + [None] * 2), ("drop-in", [True] * 4)]
)
def test_the_model_suites(name, agree, tmp_path):
    cli.main([*TINY, "--suite", name, "--json", f"{tmp_path}/out.json"])
    results = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert [{row["agrees"] for row in case["rows"]} for case in results] == [
        {value} for value in agree
    ]
    assert not any(case["skipped"] for case in results)


def test_the_drop_in_suite_stops_at_a_wrong_result(monkeypatch):
    right = direct.pyramid_roi_align
    monkeypatch.setattr(direct, "pyramid_roi_align", lambda *args: 1.1 * right(*args))
    with pytest.raises(suite.WrongResult, match="box pooler"):
        cli.main([*TINY, "--suite", "drop-in"])


SWEEP = ["bench", "--sweep", "--size", "tiny", "--device", "cpu", "--seed", "0"]


def test_the_sweep_checks_every_interface_and_prints_the_worst_first(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", [(0, 1)])
    draws = [shapes.draw(0, number, sorted(OPS), 1e-3) for number in range(300)]
    chosen = {(case.op, case.interface): case.number for case in draws if not case.compiled}
    compiled = [case.number for case in draws if case.compiled and case.op == "roi_align"]
    numbers = [*chosen.values(), compiled[0]]
    cli.main([*SWEEP, "--json", f"{tmp_path}/out.json", "--only", *map(str, numbers)])
    rows = json.loads((tmp_path / "out.json").read_text())["cases"]
    assert len(rows) == 3 * 5 + 4 * 2 + 3 + 1
    rows.sort(key=lambda row: row["peer_ms"] / row["ms"])
    printed = re.findall(r"case (\d+):", capsys.readouterr().out)
    assert printed == [str(row["number"]) for row in rows]


def test_the_sweep_reaches_the_ends_of_its_ranges():
    drawn = [shapes.draw(1, number, cases.OPS).shape for number in range(3000)]

    def span(key, axis=None):
        values = [s[key] if axis is None else s[key][axis] for s in drawn if key in s]
        return min(values), max(values)

    assert (span("channels"), span("batch"), span("rois")) == ((1, 2048), (1, 128), (0, 20_000))
    assert (span("size", 0), span("size", 1), span("spread")) == ((1, 400), (1, 672), (0, 50))
    assert span("output_size", 1) == (1, 32)
    assert {s["kernel"][0] for s in drawn if "groups" in s} == set(range(1, 8))


def test_the_sweep_stops_at_a_wrong_result(monkeypatch):
    right = ops.afe
    monkeypatch.setattr(ops, "afe", lambda *args, **kwargs: 2 * right(*args, **kwargs))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    with pytest.raises(suite.WrongResult, match=r"case \d+: afe through"):
        cli.main([*SWEEP, "--ops", "afe", "--cases", "3"])
