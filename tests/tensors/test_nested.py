from collections import UserDict, namedtuple
from dataclasses import dataclass

import torch

from probe_runner.observing import leaves, map_leaves, tensors_in
from probe_runner.tensors.nested import slots

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Output:
    logits: object


def nested(a, b, c):
    return [Pair(a, 2), {"out": Output(b)}, UserDict(ids=(c, torch.Size([3])))]


def test_all_the_walkers_enter_the_same_containers():
    tensors = [torch.tensor(float(number)) for number in range(3)]
    value = nested(*tensors)
    assert tensors_in(value) == tensors
    assert [slot for slot, _ in slots("in", value)] == ["in.0.0", "in.1.out.logits", "in.2.ids.0"]
    assert [leaf for _, leaf in leaves(value)] == [0, 2, 1, 2, torch.Size([3])]
    changed = map_leaves(value, lambda leaf: leaf + 10 if torch.is_tensor(leaf) else leaf)
    assert changed == nested(10, 11, 12)
    assert value == nested(0, 1, 2)


def test_torchs_named_results_keep_their_type():
    doubled = map_leaves(torch.tensor([1, 3]).max(0), lambda leaf: 2 * leaf)
    assert (doubled.values, doubled.indices) == (6, 2)


def test_a_list_that_holds_itself_ends():
    circle = [torch.ones(1)]
    circle.append(circle)
    assert len(tensors_in(circle)) == len(leaves(circle)) - 1 == 9
    assert map_leaves(circle, lambda leaf: None)[1][0] is None
