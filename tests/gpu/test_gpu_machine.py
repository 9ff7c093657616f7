"""The fork server leaves CUDA alone, and GPUs are found by their ids."""

import subprocess
import sys

import pytest
from by_hand import net
from gpu_support import WATCH, seen_in
from strategy_grid import FAMILIES
from support import ROOT

from trainspeed import Runner, UsageError

pytestmark = pytest.mark.gpu


def test_no_import_spoils_the_fork_server_for_later_trials(train):
    for model in ("hf", "timm"):
        train(*FAMILIES[model], "train.steps=1", "train.batch_size=2", "measure.mfu=false")
    train(*net("Net", *WATCH, steps=4), folder="run")
    assert seen_in("run")[0]["forked"]
    on_cpu = train("device=cpu", "model=mlp", "train.steps=2", "runtime.threads=1")
    assert on_cpu.metrics.peak_memory_mb < 100  # a CUDA context takes more


@pytest.mark.slow
def test_ranks_are_spawned_once_a_library_has_started_the_driver(monkeypatch, tmp_path):
    (tmp_path / "timm.py").write_text("import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)")
    monkeypatch.syspath_prepend(tmp_path)
    with Runner(quiet=True) as runner:
        with pytest.raises(UsageError, match="create_model"):
            runner.run("model=timm", folder="spoiling")  # the server imports that file for it
        record = runner.run(*net("Net", *WATCH, steps=4), folder="run")
    assert record.status == "ok" and not seen_in("run")[0]["forked"]


FIND = """
import pynvml
from trainspeed.config.machine import nvml_handle
from trainspeed.trainer.device import visible_gpus

pynvml.nvmlInit()
print([pynvml.nvmlDeviceIsMigDeviceHandle(nvml_handle(gpu.uuid)).value for gpu in visible_gpus()])
"""


@pytest.mark.simulated
def test_nvml_finds_a_mig_slice_by_cudas_id(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-01000000-0000-0000-0000-000000000000")
    found = subprocess.check_output([sys.executable, "-c", FIND], cwd=ROOT / "src", text=True)
    assert found.strip() == "[1]"
