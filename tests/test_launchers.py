"""Runs that srun starts, with the variables that it sets for its tasks."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from tiny_runs import training, write_set

from fastheads.inputs.errors import InputError
from fastheads.training.launchers import layout
from fastheads.training.options import Options


def slurm(tasks, nodes, rank=0, **more):
    per_node = max(1, tasks // nodes)
    variables = {"NTASKS": tasks, "NNODES": nodes, "PROCID": rank, "JOB_NAME": "job"}
    variables |= {"LOCALID": rank % per_node, "NODEID": rank // per_node} | more
    return {f"SLURM_{name}": str(value) for name, value in variables.items()}


BATCH = {"ENVIRONMENT": "BATCH"}
TORCHRUN = {"WORLD_SIZE": "8", "LOCAL_WORLD_SIZE": "4"}


@pytest.mark.parametrize(
    ("variables", "gpus", "given", "expected"),
    [
        (slurm(2, 2), 1, {}, (1, 2, True)),
        (slurm(8, 2, STEP_ID=0) | BATCH, 4, {}, (4, 2, True)),
        (slurm(2, 1, JOB_NAME="bash"), 2, {}, (2, 1, True)),
        (slurm(2, 2), 4, {"devices": 1}, (1, 2, True)),
        (slurm(1, 1), 2, {}, (2, 1, False)),
        (slurm(4, 1) | BATCH, 4, {}, (4, 1, False)),
        (slurm(4, 1, PTY_PORT=1), 4, {}, (4, 1, False)),
        (slurm(8, 2, STEP_NUM_TASKS=1, STEP_NUM_NODES=1), 4, {}, (4, 1, False)),
    ],
)
def test_layouts(monkeypatch, variables, gpus, given, expected):
    monkeypatch.setattr(os, "environ", dict(variables))
    devices, nodes, environment = layout(Options(**given), gpus)
    assert (devices, nodes, environment.creates_processes_externally) == expected
    environment.validate_settings(devices, nodes)


@pytest.mark.parametrize(
    ("variables", "gpus", "given", "message"),
    [
        (slurm(2, 2), 4, {}, "--ntasks-per-node=4, or pass --devices 1"),
        (slurm(4, 1), 1, {}, "without --gpus-per-task"),
        (slurm(4, 2, TASKS_PER_NODE="3,1"), 0, {}, "unevenly"),
        (slurm(2, 2), 0, {"devices": 2}, "pass --devices 1"),
        (slurm(2, 2) | BATCH, 1, {}, "start it with srun"),
        (slurm(1, 1), 1, {"nodes": 2}, "start it with srun"),
        (slurm(2, 2) | TORCHRUN, 4, {"nodes": 1}, "torchrun started 4 processes on each of 2"),
        ({"OMPI_COMM_WORLD_SIZE": "2"}, 1, {}, "would train apart"),
    ],
)
def test_layouts_that_would_waste_devices(monkeypatch, variables, gpus, given, message):
    monkeypatch.setattr(os, "environ", dict(variables))
    with pytest.raises(InputError, match=message):
        layout(Options(**given), gpus)


SECOND_RANK_IS_SIGNALLED = """
import os, signal, sys, torch
from fastheads import cli
from fastheads.training import loop
forward = loop._Losses.forward
def signalling(*args):
    if torch.distributed.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGTERM)
    return forward(*args)
loop._Losses.forward = signalling
cli.main(sys.argv[1:])
"""


@pytest.mark.parametrize(("tasks", "more"), [(2, []), (1, ["--devices", 2])])
def test_two_ranks_train_as_one_and_stop_together(tmp_path, tasks, more):
    labels = write_set(tmp_path / "x.json", [f"{number}.png" for number in range(8)])
    (tmp_path / "train.py").write_text(SECOND_RANK_IS_SIGNALLED)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        local = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    words = sys.executable, tmp_path / "train.py", *training(labels, tmp_path / "run", *more)
    started = [
        subprocess.Popen(
            list(map(str, words)),
            env=os.environ | local | {"GLOO_SOCKET_IFNAME": "lo"} | slurm(tasks, tasks, rank),
        )
        for rank in range(tasks)
    ]
    try:
        assert [task.wait(300) for task in started] == [143, 0][:tasks]
    finally:
        for task in started:
            task.kill()
    state = torch.load(tmp_path / "run/last.pt")["training"]
    assert (state["step"], state["epoch_steps"]) == (1, 2)
