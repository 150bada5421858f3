import runpy
from functools import cache
from pathlib import Path
from unittest.mock import patch

import pytest

import probe_runner
from probe_compare.analyze import analyze
from probe_compare.recording import subjobs
from probe_runner.job import planning
from probe_runner.results.findings import by_importance
from support import CASES, run_script

MODELS = {}
for _file in ("zoo.py", "pairs.py", "forms.py"):
    MODELS |= runpy.run_path(str(Path(__file__).with_name(_file)))


@pytest.fixture(scope="session")
def record(tmp_path_factory):
    """Record a variant of the decoder or of a model in one of those files, once for all tests."""

    @cache
    def recorded(model, words, level, save, noise, **settings):
        folder = tmp_path_factory.mktemp(model)
        options = {"save_tensors": list(save), "noise": noise}
        probe = probe_runner.probe(
            "tensor_check", level=level, output_dir=str(folder), options=options, **settings
        )
        # Nothing reads a recording's page, and drawing it takes longer than the training.
        with patch("probe_runner.report.page.write_page"), probe:
            if model == "decoder":
                run_script(CASES / "divergence" / "decoder.py", *(f"--{w}" for w in words.split()))
            else:
                MODELS[model](set(words.split()))
        return probe.run.path

    def record(model, words="", level="L0", save=(), noise=0.0, **settings):
        return recorded(model, words, level, save, noise, **settings)

    return record


def analysed(job, run):
    analysis = analyze(run, job.options)
    analysis.findings = by_importance(analysis.findings)
    analysis.alarms = [finding for finding in analysis.findings if finding.reaches("medium")]
    analysis.high = [finding for finding in analysis.findings if finding.reaches("high")]
    analysis.csv = run.path / "comparison.csv"
    return analysis


@pytest.fixture
def compare():
    """The analysis of two folders, without the cost of drawing its page."""

    def compare(baseline, candidate, **options):
        job = planning.plan(
            "compare", {}, {"baseline": baseline, "candidate": candidate, **options}
        )
        return analysed(job, probe_runner.load_run(planning.create_folder(job, [])))

    return compare


@pytest.fixture
def vary(record):
    """As `task.vary`, with its runs with noise, but each run is made in this process."""

    def vary(model, baseline, candidate, level="mix", **options):
        job = planning.plan("compare", {}, options)
        folder, finished = planning.create_folder(job, []), {}
        for _ in ("the two sides", "their runs with noise"):
            for subjob in subjobs(job.options, job.settings, dict(finished))[len(finished) :]:
                words = baseline if subjob.name.startswith("baseline") else candidate
                path = record(model, words, level, noise=subjob.options.get("noise", 0.0))
                (folder / subjob.name).symlink_to(path)
                finished[subjob.name] = probe_runner.load_run(path)
        return analysed(job, probe_runner.load_run(folder))

    return vary
