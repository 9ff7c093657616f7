"""Sweeps and tunings that are run again: after a stop, a kill, an edit, or an upgrade."""

import json
import os
import shutil
import sys
from pathlib import Path

import by_hand
import pytest
from by_hand import SGD, net
from made_up import Made, summary_of
from pytest import approx
from support import ROOT, faulty, own, some

from trainspeed import load_run, load_sweep
from trainspeed.results.checkpoints import saved
from trainspeed.results.sweep import Parity, load_parity
from trainspeed.results.tuning import Tuned

FIXTURES = ROOT / "tests/fixtures"
ONCE = ("sweep.repeats=1", "sweep.parity=false", "measure.mfu=false", "hydra.sweep.dir=sweep")
NARROW = [
    "parallel=single",
    "compile=none",
    "runtime.threads=1",
    "runtime.matmul=stock",
    "dataloader=torch",
    "dataloader.num_workers=0",
    "train.grad_accum=1",
]


def stored(folder, *names):
    files = (file for name in names for file in Path(folder).rglob(name))
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


def test_a_sweep_of_the_first_release_resumes_with_nothing_redone(command):
    shutil.copytree(FIXTURES / "sweep-v1-released", "sweep")
    before, rows = stored("sweep", "result.json", "parity.json"), load_sweep("sweep").rows
    grid = "model=mlp parallel=single,ddp precision=fp32,amp train.steps=8"
    status, out, _ = command("-m", *grid.split(), *ONCE[:1], *ONCE[2:])
    assert status == 0 and "Resuming: 4 trials are finished" in out
    assert stored("sweep", "result.json", "parity.json") == before
    for now, then in zip(load_sweep("sweep").rows, rows, strict=True):
        assert (now.samples_per_s, now.parity) == (then.samples_per_s, then.parity)


def test_the_first_releases_row_has_its_defaults_in_its_command_and_todays_verdict():
    overrides = ["model=resnet18", "parallel=ddp", "dataloader=cached"]
    stored = {"model": {"_name_": "resnet"}, "data": {"_name_": "images"}}
    stored |= {"parallel": {"name": "ddp"}, "dataloader": {"name": "cached"}}
    record = {"config": stored | {"train": {"batch_size": 32}}}
    reduced, whole = summary_of(
        Made(overrides, [1.0], record=record | {"facts": {"cache_images_reduced": 7}}),
        Made([*overrides, "dataloader.cache_side=auto"], [1.0], record=record),
    ).rows
    assert (reduced.parity, whole.parity) == ("different_algorithm", "equivalent")
    assert "7 images are cached reduced" in reduced.parity_reason
    former = {"parallel.sync_batch_norm=false", "dataloader.cache_side=auto"}
    former |= {"data.split=seed", "data.pixel_range=file"}
    for row in (reduced, whole):
        assert sorted(row.command.split()[1:]) == sorted([*overrides, *former])


def test_a_tuning_of_the_first_release_resumes_with_nothing_redone(command, train):
    shutil.copytree(FIXTURES / "tuning-v1", "out")
    here = train(*faulty()).environment
    for file in Path("out").rglob("result.json"):  # as if it had run on this machine
        data = json.loads(file.read_text())
        for part in ("hardware", "versions"):
            old = data["environment"][part]
            old |= {key: here[part][key] for key in old.keys() - {"trainspeed"}}
        file.write_text(json.dumps(data))
    before, then = stored("out", "result.json"), Tuned.load(Path("out"))
    words = [*own("Paced", "Pictures", "zoo_tuning", model__amp="right"), *NARROW]
    words[3] = "data._target_=zoo_planted.Pictures"
    assert command("mode=tune", "tune.budget_s=600", *words, "hydra.run.dir=out").status == 0
    now = Tuned.load(Path("out"))
    assert stored("out", "result.json") == before
    assert (now.trials, now.checks) == (then.trials, then.checks)
    assert (now.changes, now.speedup) == (["precision=amp"], then.speedup)


def test_a_checkpoint_of_the_first_release_resumes_with_nothing_redone(train):
    shutil.copytree(FIXTURES / "checkpoint-v1", "old")
    then = json.loads((saved(Path("old"))[0] / "checkpoint.json").read_text())["losses"]
    count = "+callbacks.a._target_=zoo_saving.Counts"
    resumed = train(*net("Net", *SGD, count, steps=8), "train.resume=old")
    assert [each["step"] for each in resumed.logged] == [5, 6, 7, 8]
    assert resumed.losses[:4] == then
    assert resumed.losses == approx(by_hand.loop(steps=8)[1], abs=1e-5)


def test_a_stopped_trial_goes_on_from_its_checkpoint(command, train):
    stop = ["_target_=zoo_saving.Signals", f"supervisor={os.getpid()}", "name=SIGINT"]
    words = net("Net", *(f"+callbacks.a.{word}" for word in stop), steps=80, dropout=0.3)
    grid = ["-m", *words, "train.checkpoint_every=70", *ONCE]
    assert command(*grid).status == 130
    (trial,) = Path("sweep").glob("*/1")
    (checkpoint,) = saved(trial)
    Path("mended").touch()
    status, out, _ = command(*grid)
    step, record = int(checkpoint.name[5:]), load_run(trial)
    assert status == 0 and f"going on from step {step}." in out
    assert record.metrics.timed_steps == 80 - step - 10
    assert record.losses == train(*words).losses


@pytest.mark.parametrize("edited", [False, True])
def test_a_killed_trial_goes_on_unless_its_code_has_changed(command, edited):
    """Step 20's checkpoint would leave too little to time."""
    Path("mine.py").write_text("from zoo import Net\n")
    die = "+callbacks.a._target_=zoo.Die", "+callbacks.a.at=23", "train.checkpoint_every=10"
    grid = ["-m", *net("Net", *SGD, *die, steps=24), "model._target_=mine.Net", *ONCE]
    assert command(*grid).status == 1
    if edited:
        Path("mine.py").write_text("from zoo import Net  # edited\n")
    status, out, _ = command(*grid)
    assert status == 0 and ("going on from step 10." in out) != edited
    (trial,) = Path("sweep").glob("*/1")
    assert load_run(trial).losses == approx(by_hand.loop(steps=24)[1], abs=1e-5)


NET = """import zoo
class Net(zoo.Net):
    def forward(self, x):
        return super().forward({})
"""


@pytest.mark.slow
def test_after_an_edit_trials_and_checks_run_again_and_the_old_are_kept(sweep):
    words = [*net("Net", steps=4), "model._target_=mine.Net", "precision=fp32,amp"]
    words += ["measure.mfu=false", "sweep.repeats=1"]
    Path("mine.py").write_text(NET.format("x"))
    old = sweep(*words).rows
    Path("mine.py").write_text(NET.format("x * (1 + zoo.torch.is_autocast_enabled('cpu'))"))
    new = sweep(*words)
    assert [row.parity for row in old] == ["equivalent", "reduced_precision"]
    assert [row.parity for row in new.rows] == ["equivalent", "mismatch"]
    assert not [text for text in new.warnings if "Changed" in text]
    kept = load_sweep("sweep/earlier-1").rows
    assert [(r.samples_per_s, r.parity) for r in kept] == [(r.samples_per_s, r.parity) for r in old]
    before = stored("sweep", "result.json", "parity.json")
    sweep(*words)
    assert stored("sweep", "result.json", "parity.json") == before


def test_only_the_trials_on_changed_data_run_again(command):
    for name in "ab":
        Path(name).write_text(name)
    grid = ["-m", *faulty(*ONCE, data__root="a,b")]
    command(*grid)
    before = stored("sweep", "result.json")
    Path("b").write_text("other")
    assert "the data (b). So 1 of 2 configurations" in command(*grid).out
    now = stored("sweep", "result.json")
    assert [now[file] == before[file] for file in sorted(before)] == [True, False]


def test_a_trial_that_failed_in_its_import_runs_again_once_that_is_mended(sweep):
    Path("mine.py").write_text("1 / 0\n")
    words = faulty("model._target_=mine.Net", *ONCE[:2])
    assert sweep(*words).rows[0].status != "ok"
    Path("mine.py").write_text("from zoo_faults import Net\n")
    assert sweep(*words).rows[0].status == "ok"


@pytest.mark.slow
def test_a_check_whose_process_was_killed_runs_again(sweep):
    words = faulty("sweep.repeats=1")
    folder = Path("sweep", sweep(*words).rows[0].trials[0]).parent
    Parity("unchecked", "The reference was killed.", retry=True).save(folder)
    assert sweep(*words).rows[0].parity == "equivalent"
    Parity("unchecked", "It raised.").save(folder)
    assert sweep(*words).rows[0].parity == "unchecked"
    sweep(*words, "sweep.retry_failed=true")
    assert load_parity(folder).verdict == "equivalent"


@pytest.mark.slow
@pytest.mark.parametrize(("kills", "status"), [(1, "ok"), (2, "failed")])
def test_one_killed_trial_of_the_starting_point_does_not_end_a_tuning(command, kills, status):
    words = [*faulty(), "model._target_=zoo_saving.killed", f"+model.times={kills}"]
    command("mode=tune", "tune.budget_s=9999", *words, *NARROW, "precision=fp32", "hydra.run.dir=t")
    tuned = Tuned.load(Path("t"))
    assert tuned.status == status
    assert [each.status for each in tuned.trials[:2]] == ["killed", status]


@pytest.mark.parametrize("how", some(["never opened", "closed", "reader gone"], 3))
def test_a_run_outlives_its_stdout(command, monkeypatch, how):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as stream, monkeypatch.context() as patch:
        if how == "closed":
            stream.close()
        patch.setattr(sys, "stdout", None if how == "never opened" else stream)
        assert command("-m", *faulty(*ONCE)).status == 0
    assert load_sweep("sweep").rows[0].status == "ok"
