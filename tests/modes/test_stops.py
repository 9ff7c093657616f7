"""Ctrl-C, SIGKILL and a full disk: finished work stands, nothing is left, and the sweep goes on."""

import errno
import itertools
import json
import os
import random
import re
import shlex
import signal
import time
from pathlib import Path

import pytest
from support import faulty, marked, some, start, survivors, wait_until

from trainspeed import load_run

SWEEP = ("sweep.parity=false", "hydra.sweep.dir=sweep")


def finished():
    files = Path("sweep").glob("*/*/result.json")
    return {file: text for file in files if '"status": "ok"' in (text := file.read_text())}


def assert_complete(configurations, repeats, kept):
    rows = json.loads(Path("sweep/results.json").read_text())["rows"]
    assert [row["status"] for row in rows] == ["ok"] * configurations
    assert len(finished()) == configurations * repeats
    assert kept.items() <= finished().items()


def assert_one_wandb_run_a_trial():
    logged = [folder.name.split("-")[3] for folder in Path("sweep/wandb").glob("offline-run-*")]
    trials = [load_run(file.parent).wandb["id"] for file in finished()]
    assert len(logged) == len(set(logged) | set(trials)) == len(trials) + 1  # and one for the table


def test_ctrl_c_reports_what_is_done_and_its_command_goes_on(command, tmp_path):
    planted = {"model__fault": "none,hang", "model__unless": "mended"}
    grid = faulty("parallel=ddp", "sweep.repeats=2", "wandb.mode=offline", *SWEEP, **planted)
    process = start("-m", *grid, env=marked(tmp_path), start_new_session=True)
    wait_until(Path("hanging").exists)
    os.killpg(process.pid, signal.SIGINT)  # as a terminal does
    out, _ = process.communicate(timeout=30)

    assert process.returncode == 130
    assert "Traceback" not in out
    assert not survivors(tmp_path)
    rows = json.loads(Path("sweep/results.json").read_text())["rows"]
    assert [row["status"] for row in rows] == ["interrupted"] * 2
    assert [row["samples_per_s"] is None for row in rows] == [False, True]

    kept = finished()
    Path("mended").touch()
    again = shlex.split(out.partition("To go on: ")[2].splitlines()[0])
    assert command(*again[2:]).status == 0
    assert_complete(2, 2, kept)
    assert_one_wandb_run_a_trial()


@pytest.mark.slow
def test_ctrl_c_says_how_a_run_with_checkpoints_goes_on(command):
    words = faulty("train.checkpoint_every=1", model__fault="hang", model__unless="mended")
    process = start(*words, start_new_session=True)
    wait_until(lambda: Path("hanging").exists() and [*Path().glob("*/*/*/checkpoints/step-*")])
    for _ in range(2):  # the first would wait for the step to end
        os.killpg(process.pid, signal.SIGINT)
        time.sleep(0.5)
    out, _ = process.communicate(timeout=30)

    Path("mended").touch()
    (resume,) = shlex.split(out.partition("To go on, add: ")[2].splitlines()[0])
    step = re.search(r"(?:is of|saved at) step (\d)", out)[1]
    resumed = command(*words, resume)
    assert resumed.status == 0 and f"from step {step}" in resumed.out


def test_a_sweep_killed_at_a_random_moment_leaves_nothing_and_resumes(command, tmp_path):
    settings = ("parallel=single,ddp", "dataloader.num_workers=1", "wandb.mode=offline", *SWEEP)
    grid = ["-m", *faulty(*settings, "sweep.repeats=2", data__by_file=True)]
    process = start(*grid, env=marked(tmp_path))
    wait_until(finished)
    time.sleep(random.Random(0).uniform(0, 0.5))
    process.kill()
    process.communicate()

    wait_until(lambda: not survivors(tmp_path), 30)
    pids = [file.name for file in Path("pids").iterdir()]
    assert not [file for pid in pids for file in Path("/dev/shm").glob(f"torch_{pid}_*")]
    kept = finished()
    assert command(*grid).status == 0
    assert_complete(2, 2, kept)
    assert_one_wandb_run_a_trial()


# The writes: the manifest, two for each trial, then the four result files.
@pytest.mark.parametrize("room", some([0, 4, 6], 3))
def test_a_full_disk_is_named_and_harms_no_finished_result(command, monkeypatch, room):
    writes = itertools.count()

    def fsync(fd):
        if next(writes) >= room:
            os.ftruncate(fd, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    grid = ["-m", *faulty("seed=1,2", "sweep.repeats=1", *SWEEP)]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        status, out, err = command(*grid)

    assert status == 1
    assert "No space left on device" in err and len(err.splitlines()) == 1
    assert "To go on: " in out
    assert all(json.loads(file.read_text()) for file in Path("sweep").rglob("*.json"))
    assert not list(Path("sweep").rglob("*.partial"))
    kept = finished()
    assert len(kept) == min(2, max(0, room - 1) // 2)
    assert command(*grid).status == 0
    assert_complete(2, 1, kept)


def test_an_output_folder_that_cannot_be_made_is_named(command):
    Path("taken").touch()
    for words in (["hydra.run.dir=taken/run"], ["-m", "hydra.sweep.dir=taken/sweep"]):
        status, _, err = command(*faulty(*words))
        assert status != 0
        assert "taken" in err and len(err.splitlines()) == 1
    assert not Path("pids").exists()


def test_ctrl_c_within_a_library_that_then_fails_is_still_ctrl_c(command, monkeypatch):
    def compose(*_, **__):
        try:
            raise KeyboardInterrupt
        finally:
            None.tidy_up()

    monkeypatch.setattr("trainspeed.config.hydra.composer.Composer.compose", compose)
    with pytest.raises(KeyboardInterrupt):
        command("model=mlp")
