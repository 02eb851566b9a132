"""The `fastheads` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from fastheads.cli import bench, evaluate, export, info, inspect, predict, run, train
from fastheads.inputs.errors import InputError

COMMANDS = {
    "info": info,
    "bench": bench,
    "inspect": inspect,
    "train": train,
    "eval": evaluate,
    "predict": predict,
    "export": export,
    "run": run,
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="fastheads", description="Fused kernels for detector heads."
    )
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        command.add_arguments(
            subparsers.add_parser(name, help=command.__doc__, description=command.__doc__)
        )
    options = parser.parse_args(argv)
    try:
        COMMANDS[options.command].run(options)
    except (InputError, OSError) as error:
        sys.exit(f"fastheads {options.command}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except ModuleNotFoundError as error:
        extra = {"bench": "bench", "export": "models,onnx"}.get(options.command, "train")
        sys.exit(
            f"fastheads {options.command} needs {error.name}: install fastheads with its [{extra}] extra"
        )
