"""`python -m flexind`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

# Only the chosen command is imported, so that `info` works where the rest is broken.
_COMMANDS = {
    "demo": ("flexind.demo", "run a masked attention layer forward and backward, checked and timed beside stock"),
    "bench": ("flexind.bench.command", "check and time flexind beside other implementations of attention"),
    "info": ("flexind.environment", "print what a bug report needs"),
}


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m flexind")
    commands = parser.add_subparsers(dest="command", required=True)
    parsers = {name: commands.add_parser(name, help=text, description=text) for name, (_, text) in _COMMANDS.items()}
    name = parser.parse_args(argv[:1]).command
    command = importlib.import_module(_COMMANDS[name][0])
    command.add_arguments(parsers[name])
    return command.run(parsers[name].parse_args(argv[1:]), parsers[name])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
