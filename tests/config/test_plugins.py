"""Hydra's own sweepers and launchers, which call the task function once for each job."""

import json
import os
import signal
from pathlib import Path

import pytest
import yaml
from hydra.errors import MissingConfigException
from support import faulty

from trainspeed import load_run
from trainspeed.config.hydra.command_line import explain
from trainspeed.report.terminal import Terminal
from trainspeed.trial.session import Session


def rows():
    return json.loads(Path("sweep/results.json").read_text())["rows"]


def test_the_basic_sweeper_goes_on_after_a_failed_job(command):
    grid = faulty("hydra/sweeper=basic", "hydra.sweep.dir=sweep", model__fault="raise,none")
    assert command("-m", *grid).status == 1
    assert [row["status"] for row in rows()] == ["failed", "ok"]
    assert rows()[1]["samples_per_s"] == pytest.approx(load_run("sweep/1").metrics.samples_per_s)


@pytest.mark.slow
def test_submitit_runs_a_job_in_a_process_of_its_own(command, train, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"])  # the sweep adds to it
    settings = ("hydra/launcher=submitit_local", "hydra.sweep.dir=sweep", "parallel=ddp")
    status, _, err = command("-m", *faulty(*settings))

    assert status == 0, err
    assert load_run("sweep/0").losses == train(*faulty("parallel=ddp")).losses
    assert [row["status"] for row in rows()] == ["ok"]
    assert len(list(Path("sweep/.submitit").rglob("*_result.pkl"))) == 1


def test_a_submitit_job_of_several_tasks_is_refused(command):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    status, _, err = command("-m", "hydra/launcher=submitit_local", "hydra.launcher.nodes=2")
    assert status == 2 and "torchrun" in err


def test_a_missing_plugin_is_named():
    error = MissingConfigException("", "hydra/launcher/submitit_slurm", ["basic"])
    assert explain(error, []).endswith("pip install hydra-submitit-launcher")


def test_sigterm_stays_with_a_launcher_that_handles_it():
    before = signal.signal(signal.SIGTERM, print)
    try:
        with Session(Terminal()).interruptible():
            assert signal.getsignal(signal.SIGTERM) is print
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.slow
def test_optuna_maximises_the_throughput_and_outlives_a_failed_trial(command):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = ["hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1"]
    space = {"model__sleep": "0.1,0", "model__fault": "raise,none"}
    status, _, err = command("-m", *faulty(*search, "hydra.sweep.dir=sweep", **space))

    assert status == 1, err
    assert sorted(row["status"] for row in rows()) == ["failed", "failed", "ok", "ok"]
    best = yaml.safe_load(Path("sweep/optimization_results.yaml").read_text())
    scores = [row["tokens_per_s"] or row["samples_per_s"] or 0 for row in rows()]
    assert best["best_value"] == pytest.approx(max(scores))
    assert float(best["best_params"]["+model.sleep"]) == 0
