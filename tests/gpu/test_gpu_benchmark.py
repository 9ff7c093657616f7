"""`make bench-gpu` at toy size, so that it works on the day that a GPU is at hand."""

import re
import subprocess
import sys

import pytest
from support import ROOT

pytestmark = pytest.mark.gpu


def tables(*names):
    words = [sys.executable, ROOT / "benchmarks/gpu.py", "--toy", *names]
    output = subprocess.check_output(words, text=True)
    return re.findall(r"^\| ([^|]+) \| \d[^|]* \| [\d.]+×", output, re.MULTILINE)


CONTENDERS = ["the plain loop", "the plain loop, compiled", "trainspeed"]


@pytest.mark.slow
def test_both_races_give_their_tables(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # compiling a ResNet takes minutes
    assert tables() == CONTENDERS * 2


@pytest.mark.slow
def test_so_does_gpt2_through_inductor():
    assert tables("gpt2") == CONTENDERS
