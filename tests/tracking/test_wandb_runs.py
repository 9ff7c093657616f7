"""Which W&B run a trial is, what it is called, and whose settings count."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import faulty
from wandb_server import losses, numbered, sync, track

from trainspeed import load_run
from trainspeed.config.schema import Wandb
from trainspeed.tracking.wandb_settings import fitted, project, run_name, wanted_mode


@pytest.mark.slow
def test_each_trial_gets_its_verdict_and_the_table_a_run_of_its_own(command, server, monkeypatch):
    Path("params.yaml").write_text("seed:\n  value: 999\n")
    of_an_agent = {"SWEEP_ID": "s", "SWEEP_PARAM_PATH": Path("params.yaml").resolve()}
    of_a_launch = {"LAUNCH": "True", "RUN_ID": "one", "NAME": "job", "CONFIG": '{"seed": 998}'}
    for name, value in (of_an_agent | of_a_launch).items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    grid = ("-m", *faulty("precision=fp32,bf16", "sweep.repeats=1", "hydra.sweep.dir=sweep"))
    assert "W&B" not in command(*grid).out

    rows = json.loads(Path("sweep/results.json").read_text())["rows"]
    assert [row["parity"] for row in rows] == ["equivalent", "reduced_precision"]
    for row in rows:
        record = load_run(Path("sweep", row["trials"][0]))
        run = server.runs[record.wandb["id"]]
        assert (run.summary["parity"], run.summary["status"]) == (row["parity"], "ok")
        assert run.summary["parity_error"] == row["parity_error"]
        assert run.summary["samples_per_s"] == record.metrics.samples_per_s
        assert (losses(run.history), run.exit_code) == (numbered(record), 0)
        assert (run.config["seed"], run.fields["project"]) == (record.config["seed"], "trainspeed")
        assert run.fields["displayName"] == f"{row['label']} #1"
        assert "sweep/results" not in run.summary
    assert len(server.runs) == 3
    assert len({run.fields["groupName"] for run in server.runs.values()}) == 1

    opened = set(Path("sweep/wandb").glob("run-*"))
    command(*grid)
    assert len(set(Path("sweep/wandb").glob("run-*")) - opened) == 1  # only the table's


@pytest.mark.slow
def test_a_verdict_arrives_with_an_offline_run(command, server):
    subprocess.run([sys.executable, "-m", "wandb", "offline"], check=True, capture_output=True)
    out = command("-m", *faulty("sweep.repeats=1", "wandb.tags=[a]", "hydra.sweep.dir=sweep")).out
    assert server.requests == 0
    sync(out)
    (file,) = Path("sweep").glob("*/*/result.json")
    record = load_run(file.parent)
    run = server.runs[record.wandb["id"]]
    assert (run.summary["parity"], run.summary["status"]) == ("equivalent", "ok")
    assert (losses(run.history), run.exit_code) == (numbered(record), 0)
    assert (run.config["model"], run.fields["tags"]) == (record.config["model"], ["a"])
    assert run.summary["loss"] == record.losses[-1]


@pytest.mark.slow
def test_a_deleted_trial_is_not_brought_back_by_its_verdict(command, server):
    grid = ("-m", *faulty("sweep.repeats=1", "hydra.sweep.dir=sweep"))
    command(*grid, "sweep.parity=false")
    (file,) = Path("sweep").glob("*/*/result.json")
    server.delete(load_run(file.parent).wandb["id"])
    assert "W&B" not in command(*grid).out
    assert [run.fields["jobType"] for run in server.runs.values()] == ["results"]


@pytest.mark.slow
def test_only_the_first_resume_from_the_newest_checkpoint_goes_on_in_the_run(command, server):
    def run(folder, steps, *words):
        words = (f"train.steps={steps}", "train.checkpoint_every=2", *words)
        assert command(*faulty(*words, f"hydra.run.dir={folder}")).status == 0
        return load_run(folder)

    first = run("first", 4)
    older = run("older", 4, "train.resume=first/checkpoints/step-000000002")
    heir = run("heir", 6, "train.resume=first")
    rival = run("rival", 6, "train.resume=first", "optimizer.lr=0.003")

    assert heir.wandb["id"] == first.wandb["id"] and len(server.runs) == 3
    for record, start in ((heir, 0), (older, 2), (rival, 4)):
        assert losses(server.runs[record.wandb["id"]].history) == numbered(record)[start:]


def settings(folder, text):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "settings").write_text(f"[default]\n{text}\n")


def test_a_key_beats_a_variable_which_beats_the_local_file_then_the_global(monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_CONFIG_DIR", "config")
    settings("config", "mode = offline\nproject = global")
    assert (wanted_mode(Wandb()), project(Wandb())) == ("offline", "global")
    settings("wandb", "mode = disabled\nproject = local")
    assert (wanted_mode(Wandb()), project(Wandb())) == ("disabled", "local")
    settings(".wandb", "no key and value")
    assert (wanted_mode(Wandb()), project(Wandb())) == ("offline", "global")
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setenv("WANDB_PROJECT", "variable")
    assert (wanted_mode(Wandb()), project(Wandb())) == ("auto", "variable")
    assert (wanted_mode(Wandb("disabled")), project(Wandb(project="key"))) == ("disabled", "key")


@pytest.mark.slow
def test_what_wandbs_commands_store_counts_even_from_another_folder(
    command, server, monkeypatch, tmp_path
):
    for words in (["init", "-p", "ours", "-e", "us"], ["disabled"]):
        subprocess.run([sys.executable, "-m", "wandb", *words], check=True, capture_output=True)
    server.requests = 0
    assert command(*faulty("hydra.run.dir=off", "hydra.job.chdir=true")).status == 0
    assert (server.requests, load_run(tmp_path / "off").wandb) == (0, None)
    monkeypatch.chdir(tmp_path)
    assert command(*faulty("wandb.mode=online")).status == 0
    (run,) = server.runs.values()
    assert (run.fields["project"], run.fields["entity"]) == ("ours", "us")


def test_settings_that_a_release_drops_take_no_logging_with_them(server, monkeypatch, tmp_path):
    """Only the settings that trainspeed passes: the one that keeps W&B on loopback stays."""
    Path("later_wandb.py").write_text(
        "import pathlib, wandb\n"
        "from trainspeed.tracking.wandb_process import main\n"
        "known = wandb.Settings\n"
        "def without_x(**given):\n"
        "    if gone := [name for name in given if name.startswith('x_')]:\n"
        "        pathlib.Path(gone[0]).touch()\n"
        "        raise ValueError('Extra inputs are not permitted')\n"
        "    return known(**given)\n"
        "wandb.Settings = without_x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("trainspeed.tracking.wandb_client._HELPER", "later_wandb")
    track(tmp_path, "online", [1, 2])
    assert Path("x_disable_meta").exists()
    assert losses(server.runs["same"].history) == [(1, 1.0), (2, 0.5)]


def test_a_long_name_keeps_its_keys():
    def name(precision, folder):
        path = f"data.path=/scratch/{'datasets/' * 9}{folder}/{'shards/' * 5}train"
        words = f"wandb.project={'p' * 60} {path} precision={precision} model._target_=a.{'b' * 70}"
        return fitted(f"{words}.Net +model.width=64 #12")

    names = {name(precision, folder) for precision in ("amp", "fp32") for folder in "ab"}
    assert len(names) == 4 and max(map(len, names)) <= 128
    for part in ("data.path=…", "/train precision=amp ", "b.Net +model.width=64 #12"):
        assert part in name("amp", "a")


def test_with_too_many_keys_those_of_speed_stay():
    own = [f"+model.option{number}={number}" for number in range(30)]
    name = fitted(" ".join([*own[:15], "parallel=ddp", "train.grad_accum=4", *own[15:], "#3"]))
    assert len(name) <= 128
    assert {"parallel=ddp", "train.grad_accum=4", "#3"} < set(name.split())


def test_a_given_name_stands_alone_only_for_a_single_run():
    assert run_name(Wandb(name="mine"), "wandb.name=mine seed=1", in_group=False) == "mine"
    assert run_name(Wandb(name="mine"), "wandb.name=mine seed=1", in_group=True) == "mine seed=1"
