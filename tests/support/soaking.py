"""The command line that the soak scripts share."""

import argparse
import sys

from fp8overlap.testing import launch

START_UP_S = 120


def make_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--calls", type=int, default=20000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--concurrent", type=int, metavar="RANKS", help="launch that many, under MPS"
    )
    return parser


def relaunch(arguments, least_calls_per_s):
    """Runs this script again on ``arguments.concurrent`` ranks, and returns their exit status."""
    timeout = START_UP_S + arguments.calls / least_calls_per_s
    command = *sys.argv, "--concurrent=0"
    result = launch(arguments.concurrent, *command, timeout=timeout, check=False, concurrent=True)
    print(result.stdout)
    return result.returncode
