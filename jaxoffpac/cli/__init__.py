"""The command line. Each command is a module here with a function `run`."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.metadata import version

from jaxoffpac.errors import InputError

COMMANDS = {
    "train": "Train many seeds of an algorithm on a known problem.",
    "collect": "Write a log from a bundled problem or a Gymnasium environment.",
    "check": "Say how a log is read.",
    "improve": "Learn a better policy from a log, and test it on held-out episodes.",
    "evaluate": "Estimate a policy's value from a log.",
    "predict": "Apply a saved policy to the rows of a table.",
    "reproduce": "Test one of the papers' claims, and draw the result.",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit code: 2 for bad input, 130 after Ctrl-C."""
    name, *flags = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"Warning: {message}", file=sys.stderr)
            _dispatch(name, flags)
    except (InputError, OSError) as error:
        print(f"jaxoffpac: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _dispatch(name: str, flags: list[str]) -> None:
    if name in ("-h", "--help"):
        print("usage: jaxoffpac COMMAND [--help] ...\n")
        print("\n".join(f"  {command:10} {purpose}" for command, purpose in COMMANDS.items()))
    elif name == "--version":
        print(version("jaxoffpac"))
    elif name in COMMANDS:
        import tyro

        command = importlib.import_module(f"{__name__}.{name}")
        # A command whose flags depend on one another builds its function with `runner`.
        run = command.runner(flags) if hasattr(command, "runner") else command.run
        config = (tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone)
        tyro.cli(run, args=flags, prog=f"jaxoffpac {name}", config=config)
    else:
        raise InputError(f"Unknown command '{name}'. Choose from {', '.join(COMMANDS)}.")
