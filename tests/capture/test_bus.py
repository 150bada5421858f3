"""Several tasks over one capture."""

import torch

import probe_runner
from probe_runner.tensors import queue
from support.recorder import observed_by


def step_of_adam():
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()


def test_each_task_has_its_own_memo():
    seen = []

    def remembering(word):
        return lambda session: session.subscribe(
            before_call=lambda call: setattr(call, "memo", (word, call.memo)),
            after_call=lambda call: seen.append(call.memo),
        )

    observed_by([remembering("a"), remembering("b")], lambda: torch.ones(2))
    assert seen == [("a", None), ("b", None)]


def test_a_second_subscription_adds_to_the_first():
    seen = []

    def twice(session):
        session.subscribe(after_call=lambda call: seen.append("first"))
        session.subscribe(after_call=lambda call: seen.append("second"))

    observed_by([twice], lambda: torch.ones(2))
    assert seen == ["first", "second"]


def test_views_and_hidden_updates_are_spared_only_the_task_that_asked():
    sparing, watching = [], []

    def spared(session):
        def hide(update):
            update.hidden = update.hideable

        session.subscribe(after_kernel=sparing.append, before_update=hide, views=False)

    def watcher(session):
        session.subscribe(after_kernel=watching.append)

    observed_by([spared, watcher], step_of_adam)
    for calls, expected in ((sparing, False), (watching, True)):
        assert any(call.op == "t" for call in calls) == expected
        assert any(call.phase == "optimizer" for call in calls) == expected
        assert any(call.phase == "backward" for call in calls)


def test_two_tasks_read_a_tensor_once_and_a_later_event_reads_it_again(monkeypatch):
    reads, norms = [], []
    begin = queue.begin_summary
    monkeypatch.setattr(queue, "begin_summary", lambda *a, **k: reads.append(1) or begin(*a, **k))

    def reader(session):
        def after_call(call):
            norms.append(session.readings.summary(call.outputs[0][1]).norm)

        session.subscribe(after_call=after_call)

    observed_by([reader, reader], lambda: torch.ones(4).mul_(2))
    assert (len(reads), norms) == (2, [2, 2, 4, 4])


def test_a_call_says_what_it_is_and_what_it_writes():
    seen = {}

    def listener(session):
        def before_call(call):
            written = [slot for slot, _ in call.written]
            seen[call.op, call.is_backward] = call.family, call.info.name, written

        session.subscribe(before_call=before_call)

    def work():
        x = torch.ones(2, requires_grad=True) * 2
        x += 1
        torch.nn.functional.relu(x, inplace=True).sum().backward()
        torch.exp(torch.ones(2), out=torch.empty(2))
        torch.nn.init.normal_(torch.empty(2))

    observed_by([listener], work)
    assert seen["add_", False] == ("Tensor", "add", ["input.0"])
    assert seen["relu", False] == ("Functional", "relu", ["input.0"])
    assert seen["relu", True] == ("Functional", "relu", [])
    assert seen["exp", False] == ("Torch", "exp", ["input.out"])
    assert seen["normal_", False][2] == ["input.tensor"]
    assert seen["mul", False][2] == []


def test_function_events_need_no_level_and_leave_out_backward_and_update():
    ops = []

    def subscribe(session):
        session.subscribe(after_function=lambda call: ops.append(call.op))

    def work():
        weight = torch.ones(2, requires_grad=True)
        weight.register_hook(torch.neg)
        weight.sum().backward()
        torch.optim.SGD([weight]).step()
        weight.grad = weight.grad

    observed_by([subscribe], work, level="L0", exclude=["*sum*"])
    assert [op for op in ops if op in ("sum", "neg", "add_")] == ["sum"]
    assert ops[-2:] == ["grad", "grad="]


def test_a_followed_function_is_seen_in_every_step_until_the_context_ends():
    seen, contexts, original = [], [], torch.nn.Module.train

    def subscribe(session):
        def after(result, module, mode):
            seen.append((result is module, mode, session.watching))

        contexts.append(session.following(torch.nn.Module, "train", after=after))

    def work():
        with contexts[0]:
            torch.nn.ReLU().eval()
            probe_runner.step()
            torch.nn.ReLU().train(True)

    observed_by([subscribe], work, steps=[1], step_on="manual")
    assert seen == [(True, False, False), (True, True, True)]
    assert torch.nn.Module.train is original


def test_a_handlers_own_frames_are_no_part_of_the_site():
    sites = []

    def subscribe(session):
        session.subscribe(after_backward=lambda: sites.append(session.site()))

    observed_by([subscribe], step_of_adam)
    assert sites[0].stack[0][2] == "step_of_adam"
