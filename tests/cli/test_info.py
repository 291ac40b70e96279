import re

import pytest
import torch

from fastcore import backend
from fastcore.cli import main


def rows(capsys):
    assert main(["info"]) == 0
    return dict(re.split(r"\s{2,}", line, maxsplit=1) for line in capsys.readouterr().out.splitlines() if line)


def test_it_shows_versions_hardware_and_backends(capsys):
    pytest.importorskip("fastcore._C")
    shown = rows(capsys)
    assert shown["torch"] == torch.__version__
    assert shown["instruction set"] == backend.instruction_set()
    assert shown["threads"].endswith(f"(torch: {torch.get_num_threads()})")
    assert shown["dice on cpu"] == shown["adam on cpu"] == "cpp (the default for cpu tensors)"


def test_it_explains_a_forced_backend(capsys, monkeypatch):
    monkeypatch.setenv("FASTCORE_BACKEND", "reference")
    assert rows(capsys)["dice on cpu"] == "reference (forced by FASTCORE_BACKEND)"
    monkeypatch.setenv("FASTCORE_BACKEND", "cuda")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "it takes cuda tensors" in rows(capsys)["on cpu"]
