from probe_runner.plugin import parse_record, parse_slot


def test_a_module_may_have_backward_in_its_path():
    name = "Module.backward.0.forward.1.LSTM.forward.2"
    assert parse_record(name) == ("Module", False, name, name.replace("LSTM.for", "LSTM.back"))


def test_a_kernel_may_have_backward_in_its_op():
    record = parse_record("Aten.gelu_backward.3.backward")
    assert (record.is_backward, record.forward) == (True, "Aten.gelu_backward.3.forward")


def test_slots():
    assert parse_slot("input.0.1") == ("input", "0.1")
    assert [parse_slot(slot).position for slot in ("input.2.1", "input.out")] == [2, None]
    assert parse_slot("parameter_grad.weight").is_result
    assert not parse_slot("parameter.weight").is_result
