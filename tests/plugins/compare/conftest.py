import importlib.util
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

import probe_runner
from probe_compare.analyze import analyze
from probe_runner.job import planning
from probe_runner.results.findings import by_importance
from support import CASES, run_script

_spec = importlib.util.spec_from_file_location("zoo", Path(__file__).with_name("zoo.py"))
zoo = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(zoo)


@pytest.fixture(scope="session")
def record(tmp_path_factory):
    """Record a variant of the decoder or of a model in zoo.py, once for all tests."""

    @cache
    def record(model, words="", level="L0", save=(), **settings):
        folder = tmp_path_factory.mktemp(model)
        options = {"save_tensors": list(save)}
        probe = probe_runner.probe(
            "tensor_check", level=level, output_dir=str(folder), options=options, **settings
        )
        # Nothing reads a recording's page, and drawing it takes longer than the training.
        with patch("probe_runner.report.page.write_page"), probe:
            if model == "decoder":
                run_script(CASES / "divergence" / "decoder.py", *(f"--{w}" for w in words.split()))
            else:
                getattr(zoo, model)(set(words.split()))
        return probe.run.path

    return record


@pytest.fixture
def compare():
    """The analysis of two folders, without the cost of drawing its page."""

    def compare(baseline, candidate, **options):
        job = planning.plan(
            "compare", {}, {"baseline": baseline, "candidate": candidate, **options}
        )
        run = probe_runner.load_run(planning.create_folder(job, []))
        analysis = analyze(run, job.options)
        analysis.findings = by_importance(analysis.findings)
        analysis.alarms = [finding for finding in analysis.findings if finding.reaches("medium")]
        analysis.csv = run.path / "comparison.csv"
        return analysis

    return compare
