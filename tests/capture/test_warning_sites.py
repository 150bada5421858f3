"""torch's warnings name the same lines, as often, with and without the probe."""

import warnings

import pytest
import torch
import torch.nn.functional as F

from support import probed


class Deprecated(torch.nn.Module):
    def forward(self, x):
        warnings.warn("use another", stacklevel=4)
        return x.std()


def script():
    x = torch.ones(2, 3)
    for _ in range(2):
        F.softmax(x)
        F.softmax(x)
        torch.nn.Softmax()(x)
        F.mse_loss(x, x[0])
        torch.nn.MSELoss()(x, x[0])
        x[0, :1].var()
        torch.add(x, x, out=torch.ones(1))
        torch.tensor(x)
        Deprecated()(x[0, :1])


def shown(work):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        work()
    return [(each.filename, each.lineno, str(each.message)[:30]) for each in caught]


@pytest.mark.parametrize(
    ("task", "level"), [("overflow_check", "L1"), ("tensor_check", "mix"), ("tensor_check", "L2")]
)
def test_warnings_keep_their_lines(task, level):
    plain = shown(script)
    assert len(plain) >= 9
    assert shown(lambda: probed(task, script, level=level, fail_on="never")) == plain


def test_a_filter_on_the_users_module_still_applies_and_the_filters_are_restored():
    def work():
        warnings.filterwarnings("ignore", module=__name__)
        before = list(warnings.filters)
        probed("overflow_check", lambda: F.softmax(torch.ones(2, 3)))
        assert warnings.filters == before

    assert shown(work) == []
