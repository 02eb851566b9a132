"""The docs' examples run, their commands parse, and their tables are those of bench/results."""

import contextlib
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import fastheads
from fastheads import cli
from fastheads.data.generated import write_shapes

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page):
    """Signatures and config fragments are fenced as `py`; `python` blocks are programs."""
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as patches:  # or torchvision would stop being an oracle
        patch = fastheads.patch_torchvision
        monkeypatch.setattr(fastheads, "patch_torchvision", lambda: patches.enter_context(patch()))
        for example in examples(page):
            exec(example, {})


def commands(page):
    """The arguments of each `fastheads` command in a shell block."""
    script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    lines = re.findall(r"(?:^|-m )fastheads (.*)", script.replace("\\\n", ""), re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def test_every_command_parses(monkeypatch):
    runs = []
    for command in cli.COMMANDS.values():
        monkeypatch.setattr(command, "run", runs.append)
    every = [arguments for page in PAGES for arguments in commands(page)]
    for arguments in every:
        cli.main(arguments)
    assert len(runs) == len(every) > 15


def test_the_training_walkthrough_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split in ("train", "val", "test"):
        shutil.move(write_shapes(Path("photos"), split, 2), ".")
    shutil.copytree("photos/images", "new_photos")
    _, train, evaluate, predict, *_ = commands(ROOT / "docs/training.md")
    small = "--backbone resnet10t --no-pretrained --min-size 96 --epochs 1 --set channels=32"
    for arguments in (train + small.split(), evaluate, predict):
        cli.main(arguments)
    assert len(list(Path("runs/predict").rglob("*.jpg"))) == 6


@every_page
def test_tables_are_current_and_links_resolve(page):
    text = page.read_text()
    assert runpy.run_path(str(ROOT / "bench/tables.py"))["rewritten"](text) == text
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / link).exists(), link
