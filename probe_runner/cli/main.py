"""Reads the command line's flags, and does what they ask for."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

from probe_runner.cli.help import help_text, version
from probe_runner.errors import ExitCode, UsageError
from probe_runner.launch.signals import Signals
from probe_runner.report.printing import say, show

_WHERE_SCRIPTS_GO = "A script and its arguments go after --, as in: probe-runner -- train.py --lr 1"


@dataclass
class Arguments:
    overrides: list[str]
    literal: list[str]
    help: bool
    version: bool
    multirun: bool
    cfg: str | None
    config_dir: str | None
    config_name: str | None
    report: str | None


def main(words: Sequence[str] | None = None) -> int:
    """Run `probe-runner` with these words, or with the process's own. Return the exit code."""
    try:
        return int(_dispatch(_parse(sys.argv[1:] if words is None else words)))
    except UsageError as error:
        say(str(error))
        return int(ExitCode.REFUSED)
    except KeyboardInterrupt:
        say("Interrupted.")
        return int(ExitCode.FAILED)
    except Exception:
        # An uncaught exception would exit 1, which is our exit code for findings.
        sys.excepthook(*sys.exc_info())
        say("The probe failed, through no fault of the script.")
        return int(ExitCode.FAILED)


def _dispatch(given: Arguments) -> int:
    # Each branch imports only what it needs, which keeps `--help` and refusals quick.
    if given.help or given.version:
        show(help_text(given.overrides) if given.help else version())
        return ExitCode.CLEAN
    if given.report is not None:
        from probe_runner.cli.rebuild_report import rebuild_report

        return rebuild_report(given.report)
    return _compose_and_run(given)


def _compose_and_run(given: Arguments) -> int:
    from probe_runner.compose.composer import Composer

    composer = Composer(
        given.overrides, given.literal, given.config_dir, given.config_name, given.multirun
    )
    if given.cfg:
        show(composer.shown(given.cfg).rstrip())
        return ExitCode.CLEAN
    if composer.is_sweep:
        from probe_runner.cli.sweep import run_sweep

        return run_sweep(composer)
    request = composer.request(composer.config)

    from hydra.core.utils import env_override

    from probe_runner.launch.run_job import run_job

    with Signals() as signals, env_override(composer.config.hydra.job.env_set):
        return run_job(request, signals)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See probe-runner --help.")


def _parse(words: Sequence[str]) -> Arguments:
    ours, literal = _split(list(words))
    flags, overrides = _parser().parse_known_args(ours)
    del flags.resolve
    given = Arguments(overrides, literal, **vars(flags))
    if not given.help:
        _check(given)
    return given


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    if "--" not in words:
        return words, []
    position = words.index("--")
    if position == len(words) - 1:
        raise UsageError("Nothing follows --. Name a script or command there, or leave -- out.")
    return words[:position], words[position + 1 :]


def _parser() -> _Parser:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--help", "-h", action="store_true")
    parser.add_argument("--version", action="store_true")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--cfg", "-c", choices=("job", "hydra", "all"))
    parser.add_argument("--resolve", action="store_true")  # Ignored: `--cfg job` always resolves.
    parser.add_argument("--config-dir", "-cd", "--config-path", "-cp")
    parser.add_argument("--config-name", "-cn")
    parser.add_argument("--report")
    return parser


def _check(given: Arguments) -> None:
    for word in given.overrides:
        if word.startswith("-"):
            raise UsageError(
                f"{word} is not a flag: keys are written key=value. {_WHERE_SCRIPTS_GO}"
            )
        if "=" not in word and not word.startswith("~"):
            raise UsageError(f"{word!r} is not of the form key=value. {_WHERE_SCRIPTS_GO}")
    if given.report is not None and (given.overrides or given.literal or given.multirun):
        raise UsageError("--report takes a job's folder and nothing else: it uses the stored keys.")
