"""`fastheads train`, `eval` and `predict`, on a few generated images."""

import csv
import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch
from PIL import Image

from fastheads import cli, models
from fastheads.data.generated import write_shapes
from fastheads.inputs.errors import InputError
from fastheads.training import loop, options, schedule

SMALL = [
    "--backbone",
    "resnet10t",
    "--no-pretrained",
    "--min-size",
    "96",
    "--max-size",
    "96",
    "--accelerator",
    "cpu",
]
BUDGET = ["rois_per_image=16", "train_proposals=30", "test_proposals=20"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    train = write_shapes(folder, "train", 8)
    contents = json.loads(train.read_text())  # two images, and so some batches, have no boxes
    contents["annotations"] = [box for box in contents["annotations"] if box["image_id"] > 1]
    train.write_text(json.dumps(contents))
    write_shapes(folder, "val", 5)
    return folder


def arguments(data, out, model="faster_rcnn_codh", epochs=2):
    return [
        *("train", "--train", f"{data}/train.json", "--val", f"{data}/val.json", "--out", str(out)),
        *(*SMALL, "--model", model, "--epochs", str(epochs), "--lr", "0.01"),
        *("--set", "channels=32", "score_threshold=0", *BUDGET * ("rcnn" in model)),
    ]


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    cli.main(arguments(data, folder))
    return folder


def metrics(folder):
    with open(folder / "metrics.csv") as stream:
        return [
            {key: value for key, value in row.items() if key != "seconds"}
            for row in csv.DictReader(stream)
        ]


def evaluate(capsys, *arguments):
    capsys.readouterr()
    cli.main(["eval", "--json", "--device", "cpu", *map(str, arguments)])
    return json.loads(capsys.readouterr().out)


def test_a_run_leaves_a_model_that_evaluates_and_predicts_alike(run, data, tmp_path, capsys):
    assert {path.name for path in run.iterdir()} == {
        "last.pt",
        "best.pt",
        "metrics.csv",
        "metrics.png",
        "options.yaml",
    }
    model = models.load(run / "last.pt")
    assert not model.training and model.categories[2] == (3, "triangle") and model.min_size == 96
    scores = evaluate(capsys, "--annotations", data / "val.json", "--checkpoint", run / "last.pt")
    assert scores["AP50"] == pytest.approx(float(metrics(run)[-1]["AP50"])) and scores["AP50"] > 0

    pictures = sorted(map(str, (data / "images").glob("val*")))
    for out, extra in (("plain", []), ("with_ids", ["--annotations", f"{data}/val.json"])):
        cli.main(
            [
                "predict",
                *pictures,
                "--checkpoint",
                f"{run}/last.pt",
                "--out",
                f"{tmp_path}/{out}",
                "--device",
                "cpu",
                *extra,
            ]
        )
        found = tmp_path / out / "detections.json"
        again = evaluate(capsys, "--annotations", data / "val.json", "--detections", found)
        assert again["AP50"] == pytest.approx(scores["AP50"])
    assert {entry["image_id"] for entry in json.loads(found.read_text())} == set(range(5))
    assert Image.open(tmp_path / "plain/val0003.jpg").size == (128, 128)


def test_predict_keeps_what_it_can(run, tmp_path):
    for name in ("in/a.png", "in/a.JPG", "in/sub/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (30, 20)).save(tmp_path / name)
    (tmp_path / "in/broken.jpg").write_text("?")
    with pytest.raises(SystemExit, match="1 of 4 images could not be read"):
        cli.main(
            [
                "predict",
                f"{tmp_path}/in",
                "--checkpoint",
                f"{run}/last.pt",
                "--out",
                f"{tmp_path}/out",
            ]
        )
    assert sorted(os.listdir(tmp_path / "out")) == [
        "a-2.jpg",
        "a-3.jpg",
        "a.jpg",
        "detections.json",
    ]


def test_a_new_run_never_overwrites_an_earlier_one(run, data, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="is not empty"):
        cli.main(arguments(data, run))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/fcos").mkdir(parents=True)
    (tmp_path / "runs/fcos/last.pt").write_text("precious")
    cli.main(
        [word for word in arguments(data, "--out", "fcos", 1) if word != "--out"]
        + ["--precision", "bf16-mixed"]
    )
    assert (tmp_path / "runs/fcos/last.pt").read_text() == "precious"
    assert models.load(tmp_path / "runs/fcos-2/last.pt").config["name"] == "fcos"


KILLED = """
import os, signal, sys, torch
from fastheads import cli
save, calls = torch.save, []
def dying_save(contents, stream):
    calls.append(1)
    if len(calls) == {call}:
        stream.write(b"half a checkpoint")
        stream.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    save(contents, stream)
torch.save = dying_save
cli.main(sys.argv[1:])
"""


@pytest.mark.parametrize("call", [1, 8], ids=["before any checkpoint", "in the second epoch"])
def test_a_run_killed_while_saving_resumes_to_the_same_weights(run, data, tmp_path, call):
    command = [
        sys.executable,
        "-c",
        KILLED.format(call=call),
        *arguments(data, tmp_path),
        "--checkpoint-minutes",
        "0",
    ]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    if call > 1:
        assert torch.load(tmp_path / "last.pt")["training"]["step"] == 5
    cli.main(["train", "--resume", str(tmp_path)])
    torch.testing.assert_close(
        *(models.load(folder / "last.pt").state_dict() for folder in (tmp_path, run)),
        rtol=0,
        atol=0,
    )
    assert metrics(tmp_path) == metrics(run)
    assert not list(tmp_path.glob(".*"))


def test_a_non_finite_loss_names_its_images_and_keeps_the_last_good_checkpoint(
    data, tmp_path, monkeypatch
):
    forward, steps = loop._Losses.forward, iter(range(99))
    monkeypatch.setattr(
        loop._Losses,
        "forward",
        lambda *args: {"loss_all": sum(forward(*args).values()) / (next(steps) != 2)},
    )
    with pytest.raises(
        SystemExit, match=r"not finite at step 3, on .*train\d+\.png, .*last good checkpoint"
    ):
        cli.main([*arguments(data, tmp_path), "--checkpoint-minutes", "0"])
    saved = torch.load(tmp_path / "last.pt")
    assert saved["training"]["step"] == 2 and all(
        value.isfinite().all() for value in saved["state_dict"].values()
    )


EACH_RANK_SAVES = """
import sys, torch
from fastheads import cli
from fastheads.training import loop
finish = loop.Run.finish
def finish_and_save(self):
    finish(self)
    torch.save(self.model.state_dict(), self.folder / f"rank{self.fabric.global_rank}.pt")
    self.fabric.barrier()
loop.Run.finish = finish_and_save
cli.main(sys.argv[1:])
"""


@pytest.mark.parametrize(
    ("model", "launcher"), [("double_head_rcnn_codh", "lightning"), ("fcos_ffad", "torchrun")]
)
def test_two_processes_agree(data, tmp_path, capsys, model, launcher):
    script, out = tmp_path / "train.py", tmp_path / "run"
    script.write_text(EACH_RANK_SAVES)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    if launcher == "torchrun":
        start = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        command = [*start, script, *arguments(data, out, model)]
    else:
        command = [script, *arguments(data, out, model), "--devices", "2"]
    subprocess.run(
        [sys.executable, *command],
        check=True,
        timeout=300,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    torch.testing.assert_close(
        torch.load(out / "rank0.pt"), torch.load(out / "rank1.pt"), rtol=0, atol=0
    )
    assert torch.load(out / "last.pt")["training"]["step"] == 4
    alone = evaluate(capsys, "--annotations", data / "val.json", "--checkpoint", out / "last.pt")
    assert alone["AP50"] > 0
    for name in ("AP", "AP50", "AR100"):
        assert float(metrics(out)[-1][name]) == pytest.approx(alone[name])


def test_weights_start_a_new_run_with_other_classes(run, data, tmp_path):
    contents = json.loads((data / "train.json").read_text())
    contents["categories"].append({"id": 9, "name": "star"})
    (data / "more.json").write_text(json.dumps(contents))
    extra = ["--train", f"{data}/more.json", "--weights", f"{run}/last.pt", "--lr", "0"]
    cli.main([*arguments(data, tmp_path, epochs=1), *extra])
    before, after = (models.load(folder / "last.pt") for folder in (run, tmp_path))
    assert len(after.categories) == 4 and torch.equal(after.rpn.conv.weight, before.rpn.conv.weight)


def test_options_come_from_yaml_and_flags_override_them(tmp_path, monkeypatch):
    seen = []
    monkeypatch.setattr(loop, "train", lambda options, resume: seen.append(options))
    (tmp_path / "run.yaml").write_text(
        "\ufeffTrain: x.json\nlr: 1e-3\nbatch-size: 8\nmodel_options: {alpha: 4, beta: 0.5}\n"
    )
    cli.main(
        ["train", "--config", f"{tmp_path}/run.yaml", "--batch-size", "3", "--set", "beta=null"]
    )
    assert (seen[0].lr, seen[0].batch_size, seen[0].model_options) == (
        1e-3,
        3,
        {"alpha": 4, "beta": None},
    )
    for recipe in options.RECIPES.glob("*.yaml"):
        cli.main(["train", "--config", recipe.stem])
    assert len(seen) == 5


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--epochs", "0"], "epochs must be a whole number from 1"),
        (["--lr", "nan"], "lr must be a number"),
        (["--model", "yolo"], "there is no model"),
        (["--set", "gamma=3"], "has no option 'gamma'"),
        (["--config", "nothing"], "neither a file nor one of the recipes"),
        (["--images", "/no/such/folder"], "does not exist"),
        (["--resume", "."], "is not the folder of a run"),
    ],
)
def test_bad_options_leave_no_folder(data, tmp_path, extra, message):
    with pytest.raises(SystemExit, match=message):
        cli.main([*arguments(data, tmp_path / "run"), *extra])
    assert not (tmp_path / "run").exists()


def test_the_schedule_is_the_papers():
    steps = 12 * 7330
    factors = [
        schedule.rate_factor(step, steps)
        for step in (0, 250, 500, 8 * 7330 - 1, 8 * 7330, 11 * 7330)
    ]
    assert factors == pytest.approx([0.001, 0.5005, 1, 1, 0.1, 0.01])
    assert schedule.rate_factor(30, 300) == 1
    assert (
        schedule.default_rate("faster_rcnn_codh", 4),
        schedule.default_rate("fcos_ffad", 8),
    ) == (0.005, 0.005)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_checkpoints_run_no_code(tmp_path):
    state = models.create_model("retinanet", 2, "resnet10t", channels=32).state_dict()
    torch.save(
        {"format_version": 1, "state_dict": state, "extra": Trap(tmp_path / "sprung")},
        tmp_path / "x.pt",
    )
    with pytest.raises(InputError, match="not a checkpoint of tensors"):
        models.load(tmp_path / "x.pt")
    with pytest.raises(InputError, match=r"does not (fit|hold)"):
        models.load_mmdet(tmp_path / "x.pt", "retinanet", "resnet10t")
    assert not (tmp_path / "sprung").exists()


def test_a_checkpoint_from_the_future_or_cut_short_is_refused(run, tmp_path):
    torch.save({"format_version": 2}, tmp_path / "new.pt")
    with pytest.raises(InputError, match="format version 2"):
        models.load(tmp_path / "new.pt")
    (tmp_path / "cut.pt").write_bytes((run / "last.pt").read_bytes()[:5000])
    with pytest.raises(InputError, match="is damaged"):
        models.load(tmp_path / "cut.pt")
