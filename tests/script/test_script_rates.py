"""A script's rate against the truth. Its clock is made up, so that no test depends on real time."""

import sys

import pytest
from own_scripts import TORCHRUN, script, written
from pytest import approx

from trainspeed.script.counting import between_waits

KNOWN = ("--clock", "made-up", "--sleep", 0.05)
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "samples", "tokens", "source"),
    [
        ("bare", 12, 192, "dimension 0 of the model's input (6 × 16)"),
        ("classifier", 16, None, "the DataLoader's batches"),
        ("gan", 8, None, "the DataLoader's batches"),
        ("manual", 5, 60, "dimension 1 of the model's input (12 × 5)"),
        ("with_accelerate", 8, None, "the DataLoader's batches"),
        ("with_lightning", 16, None, "the DataLoader's batches"),
        ("with_trainer", 8, 96, "the DataLoader's batches"),
        pytest.param("with_ddp", 16, None, "the DataLoader's batches", marks=slow),
    ],
)
def test_the_rate_is_that_of_the_training_steps(train, name, samples, tokens, source):
    record = train(script(name, *KNOWN), "train.steps=30")
    assert record.metrics.samples_per_s == approx(samples / 0.05)
    assert record.metrics.tokens_per_s == (tokens and approx(tokens / 0.05))
    assert (record.facts["samples_from"], record.batch_size) == (source, samples)
    assert len(record.losses) == 30 and record.facts["started_by"] == "fork"
    assert "model" not in record.config


def test_ranks_under_torchrun_count_together(train):
    record = train(script("with_ddp", *KNOWN, launcher=TORCHRUN), "train.steps=30")
    assert record.world_size == 2 and record.metrics.samples_per_s == approx(16 / 0.05)
    assert record.facts["steps_left_out"] == 2  # in which rank 0 saves


def test_a_script_with_hydra_and_wandb_of_its_own_starts_no_run(train, server, monkeypatch):
    words = "clock=made-up", "sleep=0.05"
    record = train(script("with_hydra", *words), "train.steps=12", "wandb.mode=disabled")
    assert record.metrics.samples_per_s == approx(8 / 0.05)
    assert not server.runs


def test_samples_that_cannot_be_told_are_not_guessed(train):
    command = script("gan", *KNOWN, "--loader", 0)
    record = train(command, "train.steps=12")
    assert record.metrics.samples_per_s is None and record.metrics.steps_per_s == approx(20)
    assert any("script.samples_per_step" in note for note in record.notes)
    stated = train(command, "train.steps=12", "script.samples_per_step=8")
    assert stated.metrics.samples_per_s == approx(160)


def test_a_sweep_without_samples_goes_by_steps(sweep):
    command = script("gan", "--clock", "made-up", "--sleep", "{s}", "--loader", 0)
    summary = sweep(
        command, "+vars.s=0.2,0.1", "train.steps=8", "sweep.repeats=2", "sweep.parity=false"
    )
    assert (
        summary.unit == "steps/s" and summary.winner == 1 and summary.rows[1].speedup == approx(2)
    )
    assert summary.rows[1].command.endswith("gan.py --clock made-up --sleep '{s}' --loader 0")


def test_the_loss_is_the_scripts_own(train):
    loop = """
    for number in range(50):
        optimizer.zero_grad()
        for _ in range(2):
            (0 * model(torch.ones(4, 8)).sum() + number / 2).backward()
        optimizer.step()
    """
    record = train(written(loop), "train.steps=8")
    assert record.losses == list(range(8)) and record.batch_size == 8


@pytest.mark.parametrize(
    "loop",
    [
        "for inputs in itertools.cycle(loader): learn(inputs)",
        "for inputs in list(loader) * 9: learn(inputs)",
        "for inputs in ahead(itertools.chain(*[loader] * 9), 3): learn(inputs)",
    ],
)
def test_batches_that_are_kept_or_fetched_ahead_count_once(train, loop):
    set_up = """
    import itertools
    loader = torch.utils.data.DataLoader(torch.randn(20, 8), 4)

    def learn(inputs):
        model(inputs).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def ahead(batches, count):
        held = list(itertools.islice(batches, count))
        for batch in batches:
            held.append(batch)
            yield held.pop(0)
    """
    metrics = train(written(f"{set_up}{loop}"), "train.steps=20").metrics
    assert metrics.samples_per_s == approx(4 * metrics.steps_per_s)


@pytest.mark.parametrize("mode", ["model.eval()", ""])
@pytest.mark.parametrize("skip", ["False", "number % 2"])
def test_an_evaluation_with_gradients_and_skipped_batches_count_for_nothing(train, mode, skip):
    loop = f"""
    import time
    from torch.utils.data import DataLoader
    rows, now = torch.randn(40, 8), 0.0
    time.perf_counter = lambda: now
    for _ in range(99):
        model.train()
        for number, inputs in enumerate(DataLoader(rows, 4)):
            if not {skip}:
                model(inputs).sum().backward()
                now += 1
                optimizer.step()
        {mode}
        for inputs in DataLoader(rows, 8, sampler=range(24)):
            now += model(inputs).numel()
    """
    assert train(written(loop), "train.steps=30").metrics.samples_per_s == approx(4)


def test_a_teacher_in_every_step_is_no_evaluation(train):
    loop = """
    teacher = nn.Linear(8, 1).eval()
    for _ in range(50):
        with torch.no_grad():
            teacher(torch.ones(4, 8))
        step()
    """
    record = train(written(loop), "train.steps=12", "measure.warmup=2")
    assert record.metrics.timed_steps == 10 and not any("valuat" in note for note in record.notes)


def test_a_window_runs_from_one_empty_queue_to_another():
    waits = [0, 0, 0, 0, 9, 0, 9, 0, 9, 0, 9, 0]  # two workers, whose queue was full at first
    assert between_waits(waits, step_s=4, workers=2) == range(5, 11)
    assert between_waits([0] * 12, step_s=4, workers=2) == range(12)
    assert between_waits([0] * 11 + [9], step_s=2, workers=2) is None


def test_the_diagnosis_names_the_line_that_waits(train, tmp_path):
    train(script("classifier", "--load", 0.004), "train.steps=20", "profiler=basic")
    from trainspeed.results.diagnosis import Diagnosis

    diagnosis = Diagnosis.load(tmp_path / "run-1")
    lines = [line.name for line in diagnosis.ranks[0].lines]
    assert any(name.startswith("classifier.py:") and "sleep(args.load)" in name for name in lines)
    [workers] = [each for each in diagnosis.suggestions if each.title == "Load in the background"]
    assert workers.command.endswith(f" -- {sys.executable} classifier.py --load 0.004")
    assert (
        workers.pytorch[0].startswith("# classifier.py:") and "num_workers=" in workers.pytorch[1]
    )
    assert not diagnosis.ranks[0].syncs
    assert not any("fuse" in each.title.lower() for each in diagnosis.suggestions)


@pytest.mark.slow
def test_the_hooks_add_no_graph_to_a_script_that_compiles_itself(train, tmp_path):
    import subprocess

    loop = """
    import sys
    from torch._dynamo.utils import counters
    class Wrapper(nn.Module):
        def forward(self, x):
            return self.model(x)
    (wrapper := Wrapper()).model = model
    inner = torch.compile(wrapper, backend="eager", fullgraph=True)
    whole = torch.compile(lambda x: model(x).sum(), backend="eager", fullgraph=True)
    update = torch.compile(optimizer.step, backend="eager")
    for number in range(4):
        (inner(torch.ones(4, 8)).sum() + whole(torch.ones(4, 8))).backward()
        update()
    print("graphs", counters["stats"]["unique_graphs"], counters["stats"]["calls_captured"])
    """
    train(written(loop), "measure.warmup=1")
    alone = subprocess.run([sys.executable, "mine.py"], capture_output=True, text=True, check=True)
    assert (
        alone.stdout.startswith("graphs")
        and alone.stdout in (tmp_path / "run-1/rank-0.log").read_text()
    )


@pytest.mark.parametrize("how", ["start_method=auto", "script.finish=true"])
def test_the_memory_is_the_scripts_own_however_it_starts(train, how):
    loop = """
    import torchvision
    held = torch.ones(200 * 2**18)
    for _ in range(20):
        step()
    """
    record = train(written(loop), how)
    assert record.facts["started_by"] == ("fork" if "auto" in how else "spawn")
    assert 200 < record.metrics.peak_memory_mb < 260  # torch._dynamo alone would add 150
