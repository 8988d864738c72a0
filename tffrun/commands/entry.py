"""What every command does around its own work: flags, logging and exit codes."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from absl import flags

from tffrun import errors
from tffrun.launch import startup

_MARK = "\N{BYTE ORDER MARK}"


def run(
    body: Callable[[list[str]], int | None],
    flag_values: flags.FlagValues,
    usage: str,
    *,
    takes_arguments: bool = False,
    takes_paths: bool = False,
) -> NoReturn:
    """Parses the command line into `flag_values`, calls `body` and exits.

    Args:
        body: Takes the arguments that are no flags, and may return an exit code.
        flag_values: The command's own flags. A private set leaves absl's global
            one to the user's code.
        usage: The text that `--help` prints above the flags.
        takes_arguments: Whether flags end at the first other argument.
        takes_paths: Whether other arguments may stand among the flags.
    """
    name = Path(sys.argv[0]).name
    flags.DEFINE_bool(
        "help", False, "Show this help.", short_name="h", flag_values=flag_values
    )
    flag_values.set_gnu_getopt(not takes_arguments)
    try:
        arguments = flag_values([name, *_expand(flag_values, sys.argv[1:])])[1:]
        if arguments and not (takes_arguments or takes_paths):
            raise flags.Error(f"Unexpected argument {arguments[0]!r}.")
    except flags.Error as error:
        print(f"{name}: {error}\nSee {name} --help.", file=sys.stderr)
        sys.exit(2)
    if flag_values.help:
        # In one write, since a reader such as `head` may be gone before a second.
        sys.stdout.write(f"{usage.strip()}\n\n{_describe(flag_values)}\n")
        sys.exit(0)

    _log_to_standard_error(name)
    # gRPC would log each failed handshake, of which we say more, and only once.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if not takes_arguments:  # A user's script keeps Python's own settings.
        startup.collect_seldom()
    try:
        startup.check_platform()
        sys.exit(body(arguments))
    except errors.Error as error:
        sys.exit(f"{name}: {error}")
    except KeyboardInterrupt:
        print(f"{name}: interrupted.", file=sys.stderr)
        sys.exit(130)


@contextlib.contextmanager
def subject(flag_values: flags.FlagValues, heading: str) -> Iterator[None]:
    """Has `--help` list the flags that are defined inside under `heading`."""
    earlier = set(flag_values)
    yield
    for name in flag_values:
        if name not in earlier:
            flag_values.register_key_flag_for_module(heading, flag_values[name])


def _expand(flag_values: flags.FlagValues, arguments: list[str]) -> list[str]:
    """Reads each --flagfile. absl would take a byte-order mark for part of a line."""
    try:
        lines = flag_values.read_flags_from_files(arguments, force_gnu=False)
    except UnicodeDecodeError:
        raise flags.Error("A --flagfile is not UTF-8. Save it as that.") from None
    return [
        line.removeprefix(_MARK)
        for line in lines
        if line != _MARK and not line.startswith((_MARK + "#", _MARK + "//"))
    ]


def _describe(flag_values: flags.FlagValues) -> str:
    every = list(dict.fromkeys(flag_values[name] for name in flag_values))
    if not (subjects := flag_values.key_flags_by_module_dict()):
        return _listing(every)
    others = [f for f in every if not any(f in group for group in subjects.values())]
    return "\n\n".join(
        f"{heading}:\n{_listing(group)}"
        for heading, group in [*subjects.items(), ("Other", others)]
    )


def _listing(group: list[flags.Flag]) -> str:
    lines = []
    for flag in group:
        default = f"={flag.default}" if flag.default not in (None, [], False) else ""
        lines.append(f"  --{flag.name}{default}")
        lines.append(flags.text_wrap(flag.help, 88, indent=" " * 6))
    return "\n".join(lines)


def _log_to_standard_error(name: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(f"{name}: %(message)s"))
    for package in ("tffrun", "tffrun_worker"):
        logger = logging.getLogger(package)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
