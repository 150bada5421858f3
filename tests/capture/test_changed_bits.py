import pytest
import torch

from support import probed

MASK = torch.tensor([True, False, True])


@pytest.mark.parametrize(
    ("op", "changed", "unchanged"),
    [
        *(
            (op.__name__, op, lambda x, op=op: op(x, 0)[0])
            for op in (torch.min, torch.max, torch.median, torch.nanmedian)
        ),
        ("masked_fill", lambda x: x.masked_fill(MASK, x[0]), lambda x: x.masked_fill(MASK, 2)),
    ],
)
def test_a_gradient_whose_bits_may_change_is_noted_and_no_other(op, changed, unchanged):
    def gradient(function):
        x = torch.tensor([1.0, 3.0, 2.0], requires_grad=True)
        (-function(x)).sum().backward()
        gradients.append(x.grad.view(torch.int32).tolist())

    gradients = []
    gradient(unchanged)
    assert probed("overflow_check", lambda: gradient(unchanged)).notes == []
    assert gradients[0] == gradients[1]
    (note,) = probed("overflow_check", lambda: gradient(changed)).notes
    assert f"gradient of {op}" in note
