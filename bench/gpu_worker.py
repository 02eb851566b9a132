"""Runs `fastheads` commands for gpu_check.py: a JSON list of arguments on each line of its input.

It answers each with a line on its output. One process serves many commands, so that torch is loaded
and kernels are compiled once.
"""

import contextlib
import json
import sys
import traceback

import torch

from fastheads import cli

if __name__ == "__main__":
    for line in sys.stdin:
        status = "passed"
        with contextlib.redirect_stdout(sys.stderr):
            try:
                cli.main(json.loads(line))
            except (Exception, SystemExit):
                traceback.print_exc()
                status = "failed"
        torch.cuda.empty_cache()
        print(status, flush=True)
