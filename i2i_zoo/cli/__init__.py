"""The `i2i-zoo` command. Each subcommand imports torch only when it runs, so that `--help` is fast."""

import argparse
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

from i2i_zoo import __version__
from i2i_zoo.cli import (
    analyze,
    browse_dataset,
    compare,
    convert,
    demo,
    export,
    listing,
    prepare,
    print_config,
    push,
    score,
    sweep,
    test,
    train,
    translate,
)
from i2i_zoo.cli.memory import handle_out_of_memory
from i2i_zoo.errors import UserError, format_suggestion
from i2i_zoo.utils.equivalents import FLAG_EQUIVALENTS

COMMANDS = {
    "train": train,
    "sweep": sweep,
    "test": test,
    "score": score,
    "translate": translate,
    "export": export,
    "push": push,
    "convert": convert,
    "demo": demo,
    "prepare": prepare,
    "analyze": analyze,
    "compare": compare,
    "print-config": print_config,
    "browse-dataset": browse_dataset,
    "list": listing,
}
_COMMANDS_WITH_DEVICE = ("train", "sweep", "test", "score", "translate", "demo", "analyze", "compare", "print-config")
_LIBGL_ERROR_MESSAGE = (
    "OpenCV cannot load its GUI libraries ({}). Replace it with the headless build:\n"
    "  pip uninstall -y opencv-python && pip install --force-reinstall --no-deps opencv-python-headless"
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See {self.prog} --help.")


def _parse_arguments(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="i2i-zoo", description="Unpaired image-to-image translation.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        if name in _COMMANDS_WITH_DEVICE:
            command.add_argument("--device", help="cpu, cuda, cuda:INDEX or mps (default: cuda if available, else cpu)")
    if argv and not argv[0].startswith("-") and argv[0] not in COMMANDS:
        raise UserError(f"Unknown command '{argv[0]}'. {format_suggestion(argv[0], COMMANDS)}")
    args, unknown_args = parser.parse_known_args(argv or ["--help"])
    if unknown_args:
        flags = [flag for action in commands.choices[args.command]._actions for flag in action.option_strings]
        flag = unknown_args[0].partition("=")[0]
        advice = FLAG_EQUIVALENTS.get(flag) if args.command == "train" else None
        raise UserError(f"Unknown argument '{unknown_args[0]}'. {advice or format_suggestion(flag, flags)}")
    return args


def _format_warning(message: Any, *args: Any, **kwargs: Any) -> str:
    return f"warning: {message}\n"


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, or else that of this process, and return its exit status."""
    return execute_command(sys.argv[1:] if argv is None else argv)


def execute_command(arguments: Sequence[str] | argparse.Namespace) -> int:
    """Run the command of `arguments`, which may be parsed already. Prints any `UserError`, and returns the status."""
    original_format, warnings.formatwarning = warnings.formatwarning, _format_warning
    try:
        args = arguments if isinstance(arguments, argparse.Namespace) else _parse_arguments(arguments)
        command = COMMANDS[args.command]
        with ExitStack() as stack:
            # Both contexts import torch.
            if getattr(args, "device", None) is not None:
                from i2i_zoo.utils.devices import use_device

                stack.enter_context(use_device(args.device))
            if getattr(command, "LIMITS_MEMORY", True):
                stack.enter_context(handle_out_of_memory(getattr(command, "MEMORY_ADVICE", "")))
            return command.run(args)
    except KeyboardInterrupt:
        print("\nInterrupted.", file=sys.stderr)
        return 130
    except (UserError, OSError) as error:
        # A loader's worker sends its error back with its traceback in the message.
        message = str(error).rpartition("UserError: ")[2].rpartition("ImageError: ")[2].strip()
    except ImportError as error:
        if not any(library in str(error) for library in ("libGL", "libglib", "libgthread", "libxcb")):
            raise
        message = _LIBGL_ERROR_MESSAGE.format(error)
    finally:
        warnings.formatwarning = original_format
    print(f"error: {message}", file=sys.stderr)
    return 1
