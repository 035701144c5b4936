"""Writes square.pte, the model of the conformance test. Only this needs torch."""

from pathlib import Path

import torch
from executorch.exir import to_edge


class Square(torch.nn.Module):
    def forward(self, x, offset):
        return x * x + offset, x * x


program = torch.export.export(Square(), (torch.ones(2, 3), torch.ones(2, 3)))
Path(__file__).with_name("square.pte").write_bytes(to_edge(program).to_executorch().buffer)
