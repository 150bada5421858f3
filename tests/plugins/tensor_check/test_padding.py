"""Buffers that are padded with unwritten memory for a collective."""

from support import cli, latest, write_script


def test_padding_that_is_sent_is_not_judged_and_a_nan_beside_it_is(warm):
    script = write_script("""
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        weight = torch.nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([weight])
        torch.use_deterministic_algorithms(True)  # This fills new memory with NaN.
        for value in (1.0, -1.0):
            weight.sum().backward()
            mine = torch.full((3,), value if dist.get_rank() else 1.0).log()
            buffer = torch.cat([mine, torch.empty(1)]).div_(2)
            dist.all_reduce(buffer)
            buffer.narrow(0, 0, 3).exp()
            optimizer.step()
        dist.destroy_process_group()
    """)
    cli("task=tensor_check", "nproc=2", "--", script)
    found = {(each.rank, each.step, each.op) for each in latest("tensor_check").findings}
    assert found == {(1, 1, "log"), (0, 1, "exp")}
