"""A task written against release 0.1.0, which uses every name that its plugin API had.

Never adapt this file to a change of the core: users have plugins like it.
"""

import contextlib
from collections import Counter
from dataclasses import dataclass, field

from probe_runner.plugin import (
    Analysis,
    BarChart,
    Finding,
    Heatmap,
    LineChart,
    Matrix,
    Patterns,
    Run,
    Section,
    Settings,
    Table,
    Task,
    UsageError,
    escaped,
    hookimpl,
    load_run,
    one_of,
    site_details,
    spans,
    write_csv,
)

COLUMNS = {"step": "int", "name": "str", "slot": "str", "norm": "float", "shape": "ints"}


@dataclass
class Options:
    updates: str = "hide"
    watch: list[str] = field(default_factory=lambda: ["linear"])
    stop_at: int | None = None

    def __post_init__(self):
        self.updates = one_of("task.updates", self.updates, ("hide", "show"))


def check(options, settings: Settings):
    if settings.level != "L1":
        raise UsageError("released needs level=L1.")


@hookimpl
def probe_task():
    return Task("released", Options, "Uses the whole released API.", True, check, False)


@hookimpl
@contextlib.contextmanager
def probe_observe(session, options):
    watcher = Watcher(session, options)
    session.subscribe(
        before_call=watcher.before_call,
        after_call=watcher.after_call,
        before_unselected=watcher.counter("unselected"),
        after_unselected=watcher.counter("unselected"),
        before_kernel=watcher.counter("kernels"),
        after_kernel=watcher.after_kernel,
        after_module=watcher.counter("modules"),
        before_backward=watcher.counter("backwards"),
        after_backward=watcher.counter("backwards"),
        before_update=watcher.before_update,
        after_update=watcher.after_update,
        step_end=watcher.step_end,
        views=False,
    )
    yield
    watcher.report()


class Watcher:
    def __init__(self, session, options):
        from probe_runner.observing import Session

        assert isinstance(session, Session)
        self.session, self.options = session, options
        self.patterns = Patterns(options.watch)
        self.records = session.table("records", COLUMNS)
        self.counts = Counter()
        self.facts = {}
        self.pending = []

    def counter(self, key):
        return lambda *_: self.counts.update([key])

    def before_call(self, call):
        call.memo = call.name

    def after_call(self, call):
        from probe_runner.observing import Call, Site, begin_summary

        assert isinstance(call, Call) and isinstance(call.site, Site)
        assert call.memo == call.name and call.selected and not call.collective
        self.counts[f"{call.phase} calls"] += 1
        if not self.patterns.matches(call.name):
            return
        for slot, tensor in call.outputs:
            self.pending.append((call.step, call.name, slot, begin_summary(tensor)))
        if call.forward is None and call.step == 0:
            self.site = call.site
            self.facts["call"] = [call.kind, call.op, call.module, call.parent.kind]
            self.facts["slots"] = [slot for slot, _ in call.inputs]
            self.run_again(call)

    def run_again(self, call):
        import torch

        from probe_runner.observing import Guard, isolated, readable, summarize, unobserved

        with isolated({"cpu": None}), Guard([]) as guard:
            again = call.func(*call.args, **call.kwargs)
            torch.rand(1, generator=torch.default_generator)
        self.facts["rerun"] = [summarize(again).hash == summarize(call.result).hash, guard.drew]
        self.facts["dtypes"] = sorted(map(str, guard.dtypes))
        with unobserved():
            copy = readable(call.args[0]).clone()
        with contextlib.suppress(RuntimeError), isolated({}), Guard([]) as guard:
            copy.zero_()
        self.facts["refusal"] = guard.refusal

    def after_kernel(self, call):
        self.counts[f"{call.phase} kernels"] += 1
        self.counts["writes"] += bool(call.written)

    def before_update(self, update):
        from probe_runner.observing import Update, write_count

        assert isinstance(update, Update) and not update.skipped and update.grad_scale is None
        self.counts["hideable"] += update.hideable
        update.hidden = update.hideable and self.options.updates == "hide"
        self.versions = [write_count(each) for each in update.parameters()]

    def after_update(self, update):
        from probe_runner.observing import write_count

        assert self.session.optimizers() == [update.optimizer] and update.step == self.session.step
        versions = [write_count(each) for each in update.parameters()]
        self.counts["changed"] += sum(a != b for a, b in zip(self.versions, versions, strict=True))

    def step_end(self, step):
        from probe_runner.observing import Summary, finish_summaries

        rows, self.pending = self.pending, []
        for row, summary in zip(rows, finish_summaries([row[3] for row in rows]), strict=True):
            assert isinstance(summary, Summary)
            self.records.append((*row[:3], summary.norm, list(summary.shape)))
        self.facts.setdefault("paths", [path for path, _ in self.session.modules()])
        self.facts.setdefault("parameters", list(self.session.parameters()))
        self.facts["here"] = self.session.site().line is not None
        if step == self.options.stop_at:
            self.session.stop("Told to stop.", abort=False)

    def report(self):
        session = self.session
        (session.folder() / "own.txt").write_text(escaped("${x}"))
        session.note(f"Ran on {session.world_size} rank at level {session.settings.level}.")
        session.report(Finding("critical", "mistake", "Taken back."), key="mistake")
        session.retract("mistake")
        details = {**site_details(*self.site), **self.facts, **self.counts}
        details |= {"unrecorded": session.unrecorded_calls, "crash": repr(session.crash)}
        # Every field by position, in the released order.
        place = (None, 0, "forward", "name", "linear", "0", self.site.file, self.site.line)
        session.report(Finding("medium", "facts", "What was seen.", *place, details))


@hookimpl
def probe_analyze(run: Run, options):
    records = load_run(run.path).table("records", ["step", "norm"], rank=run.ranks[0])
    write_csv(run.path / "norms.csv", records)
    steps, norms = records.step.tolist(), records.norm.tolist()
    sections: list[Section] = [
        Table("A table", ["step"], [[step] for step in steps], "Caption.", True),
        LineChart(
            "A line", {"norm": (steps, norms)}, "step", "norm", True, (1, "mark"), "Caption."
        ),
        BarChart("A bar", ["norm"], norms[:1], [0.1], "norm", True, {"limit": 1.0}, "Caption."),
        Heatmap("A map", ["norm"], ["0"], [norms[:1]], "step", "norm", True, "Caption."),
        Matrix("A matrix", ["row"], ["column"], [[("pass", "fine")]], "Caption."),
    ]
    rows = sum(batch.num_rows for batch in run.batches("records"))
    summary = f"{rows} rows of steps {spans(steps)} in {len(run.modules)} modules."
    return Analysis(run.reported, sections, ["Own note."], summary, None)
