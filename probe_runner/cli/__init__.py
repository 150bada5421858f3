"""The `probe-runner` command."""

from probe_runner.cli.main import main

__all__ = ["main"]
