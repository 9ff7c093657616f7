"""Whatever goes wrong in a trial costs that trial, is put down to its rank, and leaves nothing."""

import itertools
import tempfile
from pathlib import Path

import psutil
import pytest
from support import faulty, some, wait_until

from trainspeed import load_run
from trainspeed.launch import supervise
from trainspeed.launch.launcher import Launcher
from trainspeed.report.terminal import Terminal
from trainspeed.trial.session import Session

ONCE = ("sweep.repeats=1", "sweep.parity=false")
ON_A_RANK = {
    "raise": ("failed", "Rank {} raised ValueError: planted", "zoo_faults.py"),
    "memory": ("oom", "Rank {} ran out of memory", "zoo_faults.py"),
    "kill": ("failed", "Rank {} was killed by SIGKILL", ""),
    "segfault": ("failed", "Rank {} was killed by SIGSEGV", "zoo_faults.py"),
    "exit": ("failed", "Rank {} exited with status 0", ""),
    "late_signal": ("failed", "A loader worker of rank {} died", "ConnectionResetError"),
}
IN_A_WORKER = {
    "raise": ("failed", "Rank {} raised ValueError: planted", "zoo_faults.py"),
    "memory": ("oom", "Rank {} ran out of memory", "zoo_faults.py"),
    "kill": ("failed", "A loader worker of rank {} died", ""),
    "exit": ("failed", "A loader worker of rank {} died", ""),
}


def signed_in():
    return [int(file.name) for file in Path("pids").iterdir()]


def assert_nothing_is_left():
    pids = signed_in()
    assert not [pid for pid in pids if psutil.pid_exists(pid)]
    assert not [file for pid in pids for file in Path("/dev/shm").glob(f"torch_{pid}_*")]


@pytest.mark.parametrize(
    ("parallel", "rank", "where"),
    some([("single", 0, "model"), ("ddp", 1, "model"), ("ddp", 1, "data")]),
)
def test_a_fault_costs_one_trial(sweep, tmp_path, parallel, rank, where):
    faults = ON_A_RANK if where == "model" else IN_A_WORKER
    planted = {f"{where}__fault": ",".join(["first", *faults, "last"])}
    workers = f"dataloader.num_workers={int(where == 'data')}"
    first, *rows, last = sweep(*faulty(f"parallel={parallel}", workers, *ONCE, **planted)).rows

    assert first.status == last.status == "ok"
    for row, (status, headline, frame) in zip(rows, faults.values(), strict=True):
        record = load_run(tmp_path / "sweep" / row.trials[0])
        assert (record.status, record.failed_rank) == (status, rank), record.error
        assert record.error.startswith(headline.format(rank))
        assert frame in record.error
        assert "Connection closed" not in record.error
        assert row.samples_per_s is None
    assert_nothing_is_left()


@pytest.mark.parametrize("where", some(["model", "data"]))
def test_a_hang_shows_every_stack_and_names_the_rank(sweep, tmp_path, where):
    settings = ("parallel=ddp", "dataloader.num_workers=1", "hang_timeout=3", *ONCE)
    hung, healthy = sweep(*faulty(*settings, steps=12, **{f"{where}__fault": "hang,none"})).rows

    assert (hung.status, healthy.status) == ("timeout", "ok")
    assert load_run(tmp_path / "sweep" / hung.trials[0]).failed_rank == 1
    assert "Rank 1 is stuck" in hung.error
    assert "Rank 0, most recent call first" in hung.error
    section = "Rank 1, most" if where == "model" else "A loader worker of rank 1"
    assert "in strike" in hung.error.partition(section)[2].splitlines()[1]
    assert_nothing_is_left()


@pytest.mark.parametrize(("where", "text"), [("model", "rank 0"), ("data", "a loader worker")])
def test_a_kill_that_the_kernel_counted_is_out_of_memory(train, monkeypatch, where, text):
    monkeypatch.setattr(supervise, "oom_kills", itertools.count().__next__)
    record = train(*faulty("dataloader.num_workers=1", **{f"{where}__fault": "kill"}), status="oom")
    assert record.error.startswith(f"The kernel killed {text}")


def test_a_loss_that_is_not_finite_is_diverged(train):
    record = train(*faulty("parallel=ddp", model__fault="blow_up"), status="diverged")
    assert "at step 3" in record.error
    assert record.metrics.samples_per_s is None


def test_workers_leave_no_shared_memory_or_temporary_folder(train):
    train(*faulty("dataloader.num_workers=2", data__by_file=True))
    assert_nothing_is_left()
    before = set(Path(tempfile.gettempdir()).glob("pymp-*"))
    train(*faulty("dataloader.num_workers=1"))
    fresh = set(Path(tempfile.gettempdir()).glob("pymp-*")) - before
    wait_until(lambda: not any(map(Path.exists, fresh)), 20)  # another program's may come and go


def test_named_semaphores_and_segments_are_removed(train):
    Path("leaky.py").write_text(
        "import multiprocessing, pathlib, zoo_faults\n"
        "from multiprocessing.shared_memory import SharedMemory\n"
        "lock, segment = multiprocessing.get_context('spawn').Lock(), SharedMemory(None, True, 8)\n"
        "pathlib.Path('names').write_text(f'sem.{lock._semlock.name[1:]} {segment.name}')\n"
        "assert pathlib.Path('/dev/shm', segment.name).exists()\n"
        "Net = zoo_faults.Net\n"
    )
    train(*faulty("model._target_=leaky.Net"))
    names = Path("names").read_text().split()
    assert not [name for name in names if Path("/dev/shm", name).exists()]


@pytest.mark.slow
def test_a_killed_fork_server_is_started_again():
    before = set(psutil.Process().children())
    session = Session(Terminal(quiet=True), Launcher())
    (server,) = set(psutil.Process().children()) - before
    server.kill()
    wait_until(lambda: server.status() == psutil.STATUS_ZOMBIE)
    try:
        assert session.machine.cores >= 1
    finally:
        session.close()
    assert set(psutil.Process().children()) == before


@pytest.mark.slow
def test_spawned_ranks_give_the_losses_of_forked_ones(train):
    forked, spawned = (train(*faulty(f"start_method={way}")) for way in ("fork", "spawn"))
    assert spawned.losses == forked.losses
    assert_nothing_is_left()
