import pytest


@pytest.fixture(autouse=True)
def no_page(monkeypatch):
    """Writing the page takes longer than most of these loops."""
    monkeypatch.setattr("probe_runner.report.page.write_page", lambda *_: None)
