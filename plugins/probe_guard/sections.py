"""The charts of the loss and the gradient norm, up to the failure."""

from probe_guard import history
from probe_runner.plugin import Finding, LineChart, Run, Section


def charts(run: Run, findings: list[Finding]) -> list[Section]:
    marked = next((each for each in findings if each.reaches("medium")), None)
    mark = (marked.step, marked.kind) if marked and marked.step is not None else None
    stored = {process.state.rank: history.read(process.folder) for process in run.processes}
    charts: list[Section] = []
    for name in history.SERIES:
        series = {
            f"rank {rank}": ([step for step, _ in each[name]], [value for _, value in each[name]])
            for rank, each in stored.items()
            if each.get(name)
        }
        if series:
            is_positive = all(min(values) > 0 for _, values in series.values())
            caption = "In a long run, an early point is the largest of a group of steps."
            title = f"{name.capitalize()} by step"
            charts.append(LineChart(title, series, "step", name, is_positive, mark, caption))
    return charts
