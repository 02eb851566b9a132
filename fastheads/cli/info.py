"""Show the back ends of this installation, and why any is unavailable."""

import argparse

from fastheads.backends.installation import describe


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(options: argparse.Namespace) -> None:
    for name, value in describe().items():
        print(f"{name:<20}{value}")
