import torch

from probe_runner.observing import StorageMap


def test_views_share_an_entry_that_dies_with_the_memory():
    known, tensor = StorageMap(), torch.ones(4)
    known[tensor] = "mine"
    view = tensor[2:]
    assert (known.get(view), known.get(tensor.clone())) == ("mine", None)
    del tensor
    assert known.values() == ["mine"]
    del view
    assert len(known) == 0


def test_a_write_through_any_view_is_noticed():
    known, tensor = StorageMap(), torch.ones(4)
    known[tensor] = "mine"
    assert known.get_if_unchanged(tensor) == "mine"
    tensor[1:].zero_()
    assert (known.get_if_unchanged(tensor), known.get(tensor)) == (None, "mine")


def test_an_inference_tensor_is_never_taken_for_unchanged():
    known = StorageMap()
    with torch.inference_mode():
        tensor = torch.ones(4)
        known[tensor] = "mine"
        assert known.get_if_unchanged(tensor) is None
