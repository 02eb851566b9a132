"""`fastheads run`, on programs that know nothing of fastheads."""

import os
import re
import subprocess
import sys

PROGRAM = """
import importlib.util, multiprocessing, os, sys
assert "torch" not in sys.modules and importlib.util.find_spec("torchvision")
import torch
from torchvision.ops import nms, roi_align
import neighbour

def suppress():
    nms(torch.rand(3, 4), torch.rand(3), 0.5)

if __name__ == "__main__":
    print(sys.argv[1:], os.environ.get("CUSTOMISED"))
    maps = torch.rand(1, 2, 8, 8, requires_grad=True)
    for scale in (1.0, 0.5, 0.0):
        roi_align(maps, torch.tensor([[0, 1.0, 1, 5, 5]]), 2, scale)
    child = multiprocessing.get_context("spawn").Process(target=suppress)
    child.start()
    child.join()
    sys.exit(3)
"""


def python(folder, *arguments, **variables):
    command, environment = [sys.executable, *arguments], os.environ | variables
    return subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )


def reports(result):
    return sorted(re.findall(r"fastheads served (.*)", re.sub(r"process \d+", "it", result.stderr)))


def test_a_script_and_the_process_that_it_starts(tmp_path):
    for folder in ("project", "site"):
        (tmp_path / folder).mkdir()
    (tmp_path / "project/train.py").write_text(PROGRAM)
    (tmp_path / "project/neighbour.py").touch()
    (tmp_path / "site/sitecustomize.py").write_text("import os; os.environ['CUSTOMISED'] = 'yes'")
    paths = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    arguments = ["-h", "--", "-m", "a b"]
    result = python(
        tmp_path, "-m", "fastheads", "run", "project/train.py", *arguments, PYTHONPATH=paths
    )
    assert (result.returncode, result.stdout) == (3, f"{arguments} yes\n"), result.stderr
    assert reports(result) == [
        "1 call (nms 1) in it",
        "2 calls (roi_align 2) in it, and left 1 call (roi_align 1) to torchvision",
    ]


def test_a_module_under_torchrun_says_so_if_it_served_nothing(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, sys\n"
        "assert sys.argv[1:] == ['--lr', '3'] and sys.stdout.write_through\n"
        "if os.environ['RANK'] == '1':\n"
        "    import torch, torchvision\n"
        "    torchvision.ops.nms(torch.rand(3, 4), torch.rand(3), 0.5)\n"
    )
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --local-addr 127.0.0.1"
    rendezvous = "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    result = python(tmp_path, *f"{torchrun} {rendezvous} -m fastheads run -m job --lr 3".split())
    assert result.returncode == 0, result.stderr
    assert reports(result) == ["0 calls in rank 0", "1 call (nms 1) in rank 1"]
