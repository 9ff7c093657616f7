"""The grid, the order of its trials, their isolation, and going on after a stop."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import faulty

from trainspeed import UsageError, load_run
from trainspeed.config.hydra.composer import Composer
from trainspeed.config.machine import Gpu, Machine, allowed_cpus
from trainspeed.config.resolve import resolve
from trainspeed.config.schema import Config, Parallel
from trainspeed.modes.sweep.resource_pool import Pool
from trainspeed.results import provenance
from trainspeed.results.store import claim
from trainspeed.trial import interference

NO_PARITY = "sweep.parity=false"
ONCE = ("sweep.repeats=1", NO_PARITY)


def results():
    """When each trial's result was written, by its folder, in that order."""
    files = sorted(Path("sweep").glob("*/*/result.json"), key=lambda file: file.stat().st_mtime_ns)
    return {str(file.parent.relative_to("sweep")): file.stat().st_mtime_ns for file in files}


def test_a_sweep_ends_with_a_table_and_its_files(command):
    grid = faulty("hydra.sweep.dir=sweep", "sweep.repeats=2", model__sleep="0.05,0")
    status, out, _ = command(*grid[:3], "-m", *grid[3:])

    assert status == 0
    slow, fast = json.loads(Path("sweep/results.json").read_text())["rows"]
    assert slow["samples_per_s"] < 8 / 0.05
    assert fast["speedup"] == pytest.approx(fast["samples_per_s"] / slow["samples_per_s"])
    assert fast["parity"] == "equivalent"
    assert "trial 1/4" in out and " left" in out
    assert "+model.sleep=0 " in out.partition("Report:")[0].splitlines()[-2] + " "
    assert all(Path("sweep", name).exists() for name in ("results.csv", "results.md"))


def test_a_dry_run_lists_the_grid_and_writes_nothing(command):
    grid = (
        "precision=fp32,tf32",
        "parallel=single,ddp",
        "train.batch_size=9",
        "sweep.dry_run=true",
    )
    status, out, _ = command("-m", *grid)
    assert status == 0
    fates = out.splitlines()[2:6]
    assert "runs on 1 × cpu" in fates[0] and "the same as 1" in fates[2]
    assert "unsupported: train.batch_size=9 cannot be split" in fates[1]
    assert "3 trials would run" in out
    assert not list(Path().iterdir())


def test_duplicates_run_once_and_what_cannot_run_is_a_row(command):
    grid = ("precision=fp32,tf32", "parallel=single,ddp", "train.batch_size=9", *ONCE)
    assert command("-m", *faulty(*grid), "hydra.sweep.dir=sweep").status == 0
    rows = json.loads(Path("sweep/results.json").read_text())["rows"]
    assert [row["status"] for row in rows] == ["ok", "unsupported"] * 2
    assert rows[2]["samples_per_s"] == rows[0]["samples_per_s"]
    assert "Use a multiple of 2" in rows[1]["error"]
    assert len(results()) == 1


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        (["seed=range(1001)"], "too large"),
        (["seed=range(1000000000000)"], "too large"),
        (["seed=range(40)", "train.steps=range(10,50)"], "too large"),
        (["seed=range(11)", "sweep.repeats=1000"], "too large"),
        (["seed=range(0)"], "gives no list"),
        (["optimizer.lr=interval(0,1)"], "gives no list"),
        (["sweep.repeats=1,2"], "one value"),
        (["seed=range(20)", "train.steps=9,-1"], "train.steps=-1 is not valid"),
        (["train.steps=9,-1", "seed=range(20)"], "train.steps=-1 is not valid"),
        (["precision=fp32,amq"], "Did you mean amp?"),
        (["train.batch_size=3,5", "parallel=ddp"], "No configuration"),
    ],
)
def test_a_wrong_grid_is_refused_before_any_of_it_runs(command, grid, message):
    status, _, err = command("-m", *grid)
    assert status == 2
    assert message in err and len(err.splitlines()) == 1
    assert not list(Path().iterdir())


def test_a_grid_gives_the_configs_that_single_runs_would():
    composer = Composer(None)
    grid = ["train.steps=7,9", "model=mlp,gpt", "seed=1,2", "++model.width=8", "optimizer=sgd"]
    choices, _ = composer.grid([*grid, "wandb.name=${model._name_}-${seed}"])
    assert len(choices) == 8
    for overrides, config in choices:
        assert config == composer.single(overrides)[0][1]


def test_repeats_are_interleaved_and_each_is_a_fresh_process(sweep):
    sweep(*faulty("seed=1,2,3", "sweep.repeats=3", NO_PARITY))
    assert [Path(trial).name for trial in results()] == [*"111222333"]
    assert len(list(Path("pids").iterdir())) == 9


@pytest.mark.slow
def test_a_trial_measures_in_a_mixed_sweep_what_it_measures_alone(train, sweep, tmp_path):
    alone = {
        name: train(*faulty(f"parallel={name}", model__ballast_mb=40)) for name in ("single", "ddp")
    }
    grid = {"model__ballast_mb": "120,40", "model__meddle": "true,false"}
    rows = sweep(*faulty("parallel=ddp,single", *ONCE, **grid)).rows

    for row, name in zip(rows[-2:], ("ddp", "single"), strict=True):
        mixed = load_run(tmp_path / "sweep" / row.trials[0])
        assert mixed.facts == alone[name].facts
        assert mixed.losses == alone[name].losses
        assert mixed.metrics.peak_memory_mb == pytest.approx(
            alone[name].metrics.peak_memory_mb, abs=4
        )
    assert rows[2].peak_memory_mb - rows[-2].peak_memory_mb == pytest.approx(80, abs=8)


def test_a_configuration_that_always_fails_is_given_up(command):
    grid = faulty("sweep.repeats=3", NO_PARITY, "hydra.sweep.dir=sweep", model__fault="raise,none")
    status, out, _ = command("-m", *grid)
    assert status == 1
    assert len(results()) == 2 + 3
    assert "ValueError: planted" in out


def test_fail_fast_stops_at_the_first_failure(command):
    grid = faulty("sweep.fail_fast=true", "hydra.sweep.dir=sweep", model__fault="a,raise,b")
    status, out, _ = command("-m", *grid)
    assert status == 1
    assert len(results()) == 2
    assert "To go on:" in out


def test_resuming_runs_only_what_is_unfinished(command):
    grid = ["-m", *faulty("seed=1,2", "sweep.repeats=2", "hydra.sweep.dir=sweep")]
    command(*grid)
    kept, cut, damaged, gone = before = results()
    file = Path("sweep", cut, "result.json")
    file.write_text(file.read_text().replace('"status": "ok"', '"status": "interrupted"'))
    Path("sweep", damaged, "result.json").write_text("{")
    Path("sweep", gone, "result.json").unlink()

    status, out, _ = command(*grid)
    assert status == 0
    assert "Resuming: 1 trials are finished" in out and "is damaged" in out
    assert "Changed" not in out and "parity 1" not in out
    assert [trial for trial, time in results().items() if time == before[trial]] == [kept]


def test_a_grid_can_grow_and_failures_can_be_retried(sweep):
    failing = {"model__fault": "raise", "model__unless": "mended"}
    assert sweep(*faulty("seed=1", *ONCE, **failing)).rows[0].status == "failed"
    Path("mended").touch()
    rows = sweep(*faulty("seed=0,1", *ONCE, **failing)).rows
    assert [row.status for row in rows] == ["ok", "failed"]
    before = results()
    rows = sweep(*faulty("seed=0,1", *ONCE, "sweep.retry_failed=true", **failing)).rows
    assert [row.status for row in rows] == ["ok", "ok"]
    assert results()[rows[0].trials[0]] == before[rows[0].trials[0]]


@pytest.mark.slow
def test_resuming_says_that_the_hardware_has_changed(command):
    grid = ["-m", *faulty(NO_PARITY, "hydra.sweep.dir=sweep")]
    command(*grid, "sweep.repeats=1")
    (file,) = Path("sweep").glob("*/1/result.json")
    file.write_text(file.read_text().replace('"cores": ', '"cores": 1', 1))

    assert "finished trials ran: the hardware." in command(*grid, "sweep.repeats=1").out
    assert "Changed" not in Path("sweep/results.json").read_text()
    command(*grid, "sweep.repeats=2")
    assert "hardware. Old and new numbers are mixed" in Path("sweep/results.json").read_text()


def test_code_that_is_edited_while_the_sweep_runs_is_noticed(sweep):
    Path("mine.py").write_text("from zoo_faults import Net\nopen(__file__, 'a').write('#')\n")
    summary = sweep(*faulty("model._target_=mine.Net", "sweep.repeats=2", NO_PARITY))
    assert any("the code (mine.py)" in warning for warning in summary.warnings)


def test_a_sweep_inside_the_data_folder_is_no_change_of_the_data(sweep):
    Path("pids").symlink_to(Path("sweep").absolute())
    grid = faulty(NO_PARITY, data__root=".")
    sweep(*grid, "sweep.repeats=1")
    assert not [text for text in sweep(*grid, "sweep.repeats=2").warnings if "Changed" in text]


def test_a_huge_folder_is_stamped_by_its_first_files(tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "_LIST_UP_TO", 2)
    stamps = []
    for name in "abc":
        Path(name).touch()
        stamps.append(provenance.stamp(str(tmp_path)))
    assert stamps[0] != stamps[1] == stamps[2]


def test_two_commands_cannot_share_a_folder(sweep, tmp_path):
    with claim(tmp_path / "sweep"), pytest.raises(UsageError, match="Another trainspeed"):
        sweep(*faulty())


@pytest.mark.skipif(len(allowed_cpus()) < 2, reason="needs two cores")
def test_side_by_side_trials_overlap_on_disjoint_cores(runner, sweep, tmp_path):
    if runner._session.machine.cores < 2:
        pytest.skip("needs two cores")
    Path("pair.py").write_text(
        "import os, pathlib, time, zoo_faults\n"
        "pathlib.Path(f'{os.getpid()}.here').touch()\n"
        "while len(list(pathlib.Path().glob('*.here'))) < 2: time.sleep(0.01)\n"
        "Net = zoo_faults.Net\n"
    )
    settings = ("model._target_=pair.Net", "runtime.threads=1", "hang_timeout=30", *ONCE)
    summary = sweep(*faulty("seed=1,2", "sweep.side_by_side=true", *settings))
    records = [load_run(tmp_path / "sweep" / row.trials[0]) for row in summary.rows]
    assert [record.status for record in records] == ["ok", "ok"]
    one, other = (set(record.environment["share"]["cores"]) for record in records)
    assert one.isdisjoint(other)
    assert any("side by side" in warning for warning in summary.warnings)


@given(st.lists(st.integers(1, 8), min_size=1, max_size=20))
def test_no_gpu_or_core_is_in_two_shares(sizes):
    machine = Machine(32, True, tuple(Gpu("G", 1, str(n), True, True) for n in range(8)))
    pool, running = Pool(8, range(64), 32), []
    for size in sizes:
        resolved = resolve(Config(parallel=Parallel("ddp", size)), machine)
        while (share := pool.take(resolved)) is None:
            assert sum(len(other.gpus) for other in running) + size > 8
            pool.give_back(running.pop(0))
        running.append(share)
        assert (len(share.gpus), len(share.cores)) == (size, 8 * size)
        for kind in ("gpus", "cores"):
            taken = [item for other in running for item in getattr(other, kind)]
            assert len(taken) == len(set(taken))


def test_load_from_another_program_is_warned_of(train):
    """The burners must not be this process's descendants, or they would count as its own."""
    burn = "import os, time\nif os.fork(): os._exit(0)\nend = time.time() + 60\n"
    burn += "while time.time() < end and not os.path.exists('enough'): pass"
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        subprocess.run([sys.executable, "-c", burn], check=True)
        record = train(*faulty(steps=10, model__sleep=0.1))
    finally:
        Path("enough").touch()
        os.sched_setaffinity(0, cores)
    assert record.environment["other_load_cores"] > 0.1
    assert any(text.startswith("Load from other programs") for text in record.warnings)


def test_own_work_is_not_taken_for_load(monkeypatch):
    clock, busy, own = iter([0, 2]), iter([10, 13.8]), iter([{1: 5.0}, {1: 6.0, 2: 2.7}])
    monkeypatch.setattr(interference, "time", SimpleNamespace(monotonic=clock.__next__))
    monkeypatch.setattr(interference.InterferenceWatch, "_busy_s", lambda self: next(busy))
    monkeypatch.setattr(interference, "_own_s", lambda cores, peers: next(own))
    watch = interference.InterferenceWatch([0, 1], threads=2)
    others = watch.others()
    assert others == pytest.approx(0.05)
    assert watch.warning(others) is None
