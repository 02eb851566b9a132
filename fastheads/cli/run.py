"""Run a Python program, unedited, with torchvision's ops routed to the fused kernels."""

import argparse
import os
import sys

from fastheads.compat import startup


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-m", dest="is_module", action="store_true", help="the program is a module, as in python -m"
    )
    parser.add_argument("program", nargs=argparse.PARSER, help="a script, then its own arguments")


def run(options: argparse.Namespace) -> None:
    """Becomes a new interpreter, so the program's arguments, signals and exit status are its own."""
    paths = filter(None, [*startup.__path__, os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(paths), "FASTHEADS_RUN_PID": str(os.getpid())}
    flags = ["-u"] if getattr(sys.stdout, "write_through", False) else []  # torchrun passes it
    command = [sys.executable, *flags, *(["-m"] if options.is_module else []), *options.program]
    os.execve(sys.executable, command, os.environ | variables)
