"""`nesterov-optax`: parses the arguments, runs a command and reports its failure."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from nesterov_optax.demo import output, ravine_command, steps_command, train_command
from nesterov_optax.demo.errors import DivergedError, UsageError

_DEMO_MODULES = {"flax", "matplotlib", "orbax", "sklearn", "tqdm"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="nesterov-optax", description="Nesterov's accelerated gradient for JAX."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (steps_command, ravine_command, train_command):
        subparser = commands.add_parser(
            command.NAME, help=command.SUMMARY, description=command.SUMMARY
        )
        command.add_arguments(subparser)
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
        subparser.add_argument(
            "--plot",
            type=Path,
            metavar="FILE",
            help=f"draw {command.PICTURE}, as .png, .svg or .pdf",
        )
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(_joined(sys.argv[1:] if argv is None else argv))
    try:
        if arguments.plot is not None:
            output.check_picture_path(arguments.plot)
        arguments.run(arguments)
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in _DEMO_MODULES:
            raise
        return _fail(
            f"{module} is missing. It comes with the extra `demo`: in a clone of the project,"
            ' run pip install ".[demo]"',
            status=2,
        )
    except UsageError as error:
        return _fail(str(error), status=2)
    except DivergedError as error:
        return _fail(str(error), status=1)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        return _fail(f"out of memory. Try a smaller model, batch or run. ({error})", status=2)
    except BrokenPipeError:  # as under `| head`; Python would complain again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except KeyboardInterrupt:
        return _fail("interrupted", status=130)
    return 0


def _joined(argv: Sequence[str]) -> list[str]:
    """argparse would take a value such as -1,2 for a flag, unless = joins it to its own."""
    joined: list[str] = []
    for word in argv:
        if joined and joined[-1] in steps_command.SIGNED and not word.startswith("--"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _fail(message: str, status: int) -> int:
    print(f"nesterov-optax: error: {message}", file=sys.stderr)
    return status
