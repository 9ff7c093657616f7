"""Hydra's interpolations, variables, callbacks and plugins do here what they do anywhere."""

import json
import os
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from support import faulty, own

from trainspeed import UsageError, load_run, load_sweep
from trainspeed.config.hydra import plugins
from trainspeed.config.hydra.composer import Composer

QUICK = ("train.steps=4", "train.batch_size=8", "measure.mfu=false")
WATCHING = [*own("Net", "rows", "zoo_hydra", model__out="${hydra:runtime.output_dir}"), *QUICK]
ONCE = ("sweep.repeats=1", "sweep.parity=false", "hydra.sweep.dir=sweep")


def seen(folder):
    return json.loads(Path(folder, "seen.json").read_text())


def trials():
    return [Path("sweep", trial).absolute() for r in load_sweep("sweep").rows for trial in r.trials]


def test_the_working_folder_can_be_named_on_the_command_line(command, train):
    Path("seed").write_text("3")
    words = *WATCHING, "+data.path=${hydra:runtime.cwd}/seed"
    status, _, err = command(*words, "hydra.job.chdir=true", "hydra.run.dir=${hydra:runtime.cwd}/a")
    assert status == 0, err
    assert load_run("a").losses == train(*WATCHING, "+data.path=seed", folder="b").losses
    assert Path("a/seen.json").exists() and Path("b/seen.json").exists()
    [(_, config)], _ = Composer(None).grid(words)
    assert config.data.arguments["path"] == str(Path("seed").absolute())


def test_each_trial_has_its_jobs_number_and_a_folder_of_its_own(command):
    words = "-m", *WATCHING, "seed=5,6", "+model.num=${hydra:job.num}", *ONCE, "sweep.repeats=2"
    assert command(*words).status == 0
    assert [seen(trial)["num"] for trial in trials()] == [0, 0, 1, 1]
    assert [load_run(trial).config["model"]["out"] for trial in trials()] == [*map(str, trials())]
    before = list(map(seen, trials()))
    assert command(*words).status == 0 and list(map(seen, trials())) == before


def test_job_callbacks_hear_of_every_trial(command):
    diary = "+hydra.callbacks.diary._target_=zoo_hydra.Diary"
    assert command("-m", *faulty("seed=7", diary, *ONCE, model__fault="none,raise")).status == 1
    good, bad = trials()
    assert [json.loads(line) for line in Path("diary").read_text().splitlines()] == [
        ["start", 0, 7, str(good)],
        ["end", 0, 7, load_run(good).metrics.samples_per_s],
        ["start", 1, 7, str(bad)],
        ["end", 1, 7, "failed"],
    ]


@pytest.mark.slow
def test_subdir_names_a_configurations_folder(command):
    words = "-m", *WATCHING, *ONCE, "hydra.sweep.subdir=job/${hydra.job.num}"
    assert command(*words, "seed=5,6").status == 0
    assert [load_run(f"sweep/job/{number}/1").config["seed"] for number in (0, 1)] == [5, 6]
    before = list(map(seen, trials()))
    assert command(*words, "seed=5,6").status == 0 and list(map(seen, trials())) == before
    status, _, err = command(*words, "seed=8,6")
    assert status == 2 and "holds trials of other settings" in err


@pytest.mark.parametrize(("subdir", "message"), [("same", "two config"), ("../${seed}", "inside")])
def test_a_subdir_that_would_mix_trials_is_refused(sweep, subdir, message):
    with pytest.raises(UsageError, match=message):
        sweep(*WATCHING, "seed=1,2", f"hydra.sweep.subdir={subdir}")


@pytest.mark.slow
def test_env_set_is_in_place_when_python_starts(command):
    setting = "+hydra.job.env_set.MARK=job${hydra:job.num}"
    assert command(*WATCHING, "+hydra.job.env_set.MARK=job0", "hydra.run.dir=run").status == 0
    assert seen("run")["at_start"] == "job0"
    assert command("-m", *WATCHING, setting, "seed=0,1", *ONCE).status == 0
    assert [seen(trial)["at_start"] for trial in trials()] == ["job0", "job1"]
    assert command(*WATCHING, "hydra.run.dir=plain").status == 0
    assert seen("plain")["at_start"] is None and "MARK" not in os.environ


def plugged(sweeper=None, launcher="basic.BasicLauncher", **options):
    launcher = {"_target_": launcher, "gpus_per_node": None} | options
    return OmegaConf.create(
        {"sweeper": sweeper or {}, "launcher": launcher, "job": {"env_set": {}}}
    )


# The keys and defaults of hydra-ax-sweeper and hydra-nevergrad-sweeper 1.2.0.
AX = {
    "max_batch_size": None,
    "ax_config": {"experiment": {"minimize": True}, "early_stop": {"minimize": True}},
}
NEVERGRAD = {"optim": {"maximize": False, "num_workers": 10}}
LOCAL = "submitit_launcher.LocalLauncher"


def test_ax_and_nevergrad_seek_the_fastest():
    assert plugins.maximizing(plugged(AX)) == [
        "hydra.sweeper.ax_config.experiment.minimize=false",
        "hydra.sweeper.ax_config.early_stop.minimize=false",
    ]
    assert plugins.maximizing(plugged(NEVERGRAD)) == ["hydra.sweeper.optim.maximize=true"]
    assert plugins.maximizing(plugged({"max_batch_size": None})) == []


def test_only_jobs_on_this_machine_take_turns():
    assert plugins.one_at_a_time(plugged(AX, LOCAL)) == ["hydra.sweeper.max_batch_size=1"]
    joblib = plugged(NEVERGRAD, "joblib_launcher.JoblibLauncher")
    assert plugins.one_at_a_time(joblib) == ["hydra.sweeper.optim.num_workers=1"]
    assert plugins.one_at_a_time(plugged(AX, "submitit_launcher.SlurmLauncher")) == []


def test_a_local_job_sees_the_gpus_that_the_command_sees(monkeypatch):
    def shown(**options):
        [word] = plugins.visible_gpus(plugged(None, LOCAL, **options), lambda: 3)
        return word.partition("CUDA_VISIBLE_DEVICES=")[2]

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert shown() == "'0,1,2'"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    assert (shown(), shown(gpus_per_node=1)) == ("'4,6'", "'4'")


@pytest.mark.slow
def test_submitit_local_runs_one_job_at_a_time(command, monkeypatch):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    monkeypatch.setenv("PYTHONPATH", os.environ["PYTHONPATH"])  # the sweep adds to it
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "97,98")
    words = "hydra/launcher=submitit_local", "seed=1,2", "device=cpu", "+model.token=Zq7Kx9Wv"
    callback = "+hydra.callbacks.gpus._target_=zoo_hydra.Gpus"
    status, _, err = command("-m", *WATCHING, *words, callback, "hydra.sweep.dir=sweep")
    assert status == 0, err
    assert (Path("gpus").read_text(), seen("sweep/1")["token"]) == ("97,98", "Zq7Kx9Wv")
    first_ended, second_began = Path("sweep/0/result.json"), Path("sweep/1/.hydra/config.yaml")
    assert first_ended.stat().st_mtime_ns <= second_began.stat().st_mtime_ns
    files = [file for file in Path("sweep").rglob("*.*") if file.is_file()]
    assert {file.name for file in files if b"Zq7Kx9Wv" in file.read_bytes()} == {"seen.json"}
