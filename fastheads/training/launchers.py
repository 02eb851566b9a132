"""How many processes torchrun or SLURM's srun has started, and so what a run's devices are."""

import os
from typing import NamedTuple

from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)

from fastheads.inputs.errors import InputError
from fastheads.training.options import Options


class Layout(NamedTuple):
    devices: int  # on each node
    nodes: int
    environment: ClusterEnvironment | None = None  # None leaves the choice to Lightning


def layout(options: Options, gpus: int) -> Layout:
    if per_node := int(os.environ.get("LOCAL_WORLD_SIZE", 0)):
        started = Layout(per_node, int(os.environ["WORLD_SIZE"]) // per_node)
        return _agreed(options, started, "torchrun")
    if (tasks := _srun_tasks()) > 1:
        return _agreed(options, _srun_layout(tasks, options, gpus), "srun")
    devices, nodes = options.devices or gpus or 1, options.nodes or 1
    if (ranks := int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1))) not in (1, devices * nodes):
        raise InputError(f"mpirun started {ranks} processes that would train apart: use torchrun")
    if "SLURM_NTASKS" not in os.environ:
        return Layout(devices, nodes)
    if (held := _slurm_nodes()) > 1 and options.nodes is None:
        raise InputError(
            f"the job has {held} nodes, but this is its only process: start it with srun and "
            "--ntasks-per-node, or pass --nodes 1"
        )
    if nodes > 1 and "MASTER_ADDR" not in os.environ:
        raise InputError(
            f"nodes is {nodes}, but there is one task: start it with srun --nodes {nodes}"
        )
    # Lightning's SLURM support would wait for srun to start a process for each other device.
    return Layout(devices, nodes, LightningEnvironment())


def _agreed(options: Options, started: Layout, launcher: str) -> Layout:
    for name in ("devices", "nodes"):
        if getattr(options, name) not in (None, getattr(started, name)):
            raise InputError(
                f"{name} is {getattr(options, name)}, but {launcher} started {started.devices} "
                f"processes on each of {started.nodes} nodes: pass --{name} {getattr(started, name)}, "
                f"or change {launcher}'s options"
            )
    return started


def _slurm(step: str, job: str) -> str:
    """A step may use only a part of its job."""
    return os.environ.get(f"SLURM_STEP_{step}") or os.environ.get(f"SLURM_{job}", "1")


def _slurm_nodes() -> int:
    return int(_slurm("NUM_NODES", "NNODES"))


def _srun_tasks() -> int:
    """A batch script and an interactive shell see their job's count of tasks, but run once."""
    in_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if in_script or "SLURM_PTY_PORT" in os.environ or "SLURM_PROCID" not in os.environ:
        return 1
    return int(_slurm("NUM_TASKS", "NTASKS"))


def _srun_layout(tasks: int, options: Options, gpus: int) -> Layout:
    nodes = _slurm_nodes()
    if tasks % nodes or "," in _slurm("TASKS_PER_NODE", "TASKS_PER_NODE"):
        raise InputError(f"srun spread {tasks} tasks unevenly: give it --ntasks-per-node")
    per_node = tasks // nodes
    if per_node > gpus > 0:
        raise InputError(
            f"srun started {per_node} tasks on a node, and each sees {gpus} GPUs: give it "
            f"--gpus-per-node={per_node}, without --gpus-per-task or --gpu-bind"
        )
    if per_node < gpus and options.devices is None:
        raise InputError(
            f"a node has {gpus} GPUs, but srun started {per_node} tasks on it: give it "
            f"--ntasks-per-node={gpus}, or pass --devices {per_node}"
        )
    # Lightning reads only these, and srun sets the last only if it was given that option.
    os.environ.update(
        SLURM_NTASKS=str(tasks), SLURM_NNODES=str(nodes), SLURM_NTASKS_PER_NODE=str(per_node)
    )
    return Layout(per_node, nodes, SLURMEnvironment(auto_requeue=False))
