"""Guards a port against its reference. Run it with: pytest examples/test_port.py"""

import torch
import torch.nn.functional as F
from torch import nn

import probe_runner


class Reference(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Port(nn.Module):
    """The same layer under other names, with its first two matrices fused."""

    def __init__(self, reference):
        super().__init__()
        self.fused, self.out = nn.Linear(16, 64), nn.Linear(32, 16)
        gate, up = reference.gate.state_dict(), reference.up.state_dict()
        self.fused.load_state_dict({key: torch.cat([gate[key], up[key]]) for key in gate})
        self.out.load_state_dict(reference.down.state_dict())

    def forward(self, x):
        gate, up = self.fused(x).chunk(2, -1)
        return self.out(gate * gate.sigmoid() * up)


def record(model, folder):
    x = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))
    with probe_runner.probe("tensor_check", level="mix", output_dir=folder) as probe:
        model(x).square().mean().backward()
    return probe.run


def test_the_port_matches_its_reference(tmp_path):
    reference = Reference()
    port = Port(reference)
    folders = {"baseline": record(reference, tmp_path), "candidate": record(port, tmp_path)}
    probe_runner.run_task("compare", options=folders, output_dir=tmp_path).raise_for_findings()
