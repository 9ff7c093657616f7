"""mode=tune: the search on made-up speeds with a known best, and real tunings of paced models."""

import json
import math
import random
import shlex
import shutil
import signal
import threading
import time
from dataclasses import fields, replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from pytest import approx
from support import ROOT, own, some, wait_until
from wandb_server import read_offline

from trainspeed.config.hydra.amend import merged
from trainspeed.config.hydra.composer import Composer
from trainspeed.config.machine import Gpu, Machine
from trainspeed.config.tuning import Tuning
from trainspeed.modes.tune import trials as benches
from trainspeed.modes.tune.candidate import Candidate
from trainspeed.modes.tune.conclusion import conclude
from trainspeed.modes.tune.search import Search
from trainspeed.modes.tune.search_space import Space
from trainspeed.report.preset import as_experiment
from trainspeed.report.tuning import render_tuning
from trainspeed.results import tuning as stored
from trainspeed.results.metrics import Metrics
from trainspeed.results.record import Record
from trainspeed.results.sweep import Parity
from trainspeed.results.tuning import Attempt, Tuned
from trainspeed.traces.plain_pytorch import plain_pytorch

CPU = Machine(8, compiler=True)
GPUS = Machine(32, compiler=True, gpus=(Gpu("H100", 80_000, "u", True, True),) * 4)


class MadeUpBench:
    """A trial takes a second, at a rate that `speed` gives for its config, with some noise."""

    crash, trial_s = None, 1

    def __init__(self, space, speed, seed, verdict, noise):
        self.space, self.speed, self.verdict, self.noise = space, speed, verdict, noise
        self.left_s, self.random = space.start.tune.budget_s, random.Random(seed)
        self.journal, self.plans = Tuned("id", "", self.left_s), []

    def measure(self, changes, purpose, rate, *, needs_s, spare_s, floor):
        resolved = self.space.resolved(changes)
        startup_s = 30 * (resolved.config.compile.name != "none")
        if self.left_s - spare_s < max(needs_s, self.trial_s):
            return None
        self.left_s -= self.trial_s
        self.plans.append(resolved)
        if (rate := self.speed(resolved.config)) is None:
            return Attempt(list(changes), purpose, "", "oom", "No memory.", 1)
        if (changes, purpose) == self.crash:
            return Attempt(list(changes), purpose, "", "failed", "A crash.", 1)
        rate *= math.exp(self.random.gauss(0, self.noise))
        memory_mb = resolved.micro_batch_size * (
            2 if resolved.config.train.activation_checkpointing else 10
        )
        figures = self.trial_s, rate, 1, memory_mb, startup_s
        return Attempt(list(changes), purpose, "", "ok", None, *figures)

    def resume_confirmation(self, changes):
        pass

    def diagnosis(self, attempt):
        return None

    def parity(self, changes, spare_s):
        found = Parity(verdict := self.verdict(self.space.config(changes)), verdict)
        return self.journal.checks.setdefault(" ".join(changes), found)


@pytest.fixture(scope="module")
def composer():
    return Composer(None)


@pytest.fixture
def search(composer):
    def run(words, speed, machine=CPU, verdict=lambda config: "equivalent", seeds=(0,), noise=0.03):
        (overrides, config), _ = composer.single(words.split())
        results, space = [], Space(config, overrides, machine)
        for seed in seeds:
            bench = MadeUpBench(space, speed, seed, verdict, noise)
            (found := Search(space, bench)).run()
            tuned = replace(conclude(bench.journal, found, space), decisions=found.decisions)
            results.append((tuned, bench))
        return results if len(seeds) > 1 else results[0]

    return run


def gpu_speed(config):
    rate = 100 * (2 if config.precision.name == "amp_bf16" else 1)
    rate *= 1.5 if config.compile.name == "inductor" else 1
    rate *= 3.5 if config.parallel.name == "ddp" else 1
    rate *= 9 if config.parallel.name == "local_sgd" else 1
    return rate / (1 + 1 / (1 + config.dataloader.num_workers) ** 2)


def test_a_pair_is_found_although_neither_helps_alone(search):
    def speed(config):
        return 380 if config.precision.name == "amp_bf16" and config.compile.cuda_graphs else 100

    tuned, bench = search("tune.budget_s=200", speed, GPUS)
    assert speed(bench.space.resolved(tuned.changes).config) == 380


def test_a_change_that_harms_beside_a_later_one_is_taken_out_again(search):
    def speed(config):
        sharded, compiled = config.parallel.distributed, config.compile.name != "none"
        tf32 = config.precision.name == "tf32"
        rate = {(0, 0): 100, (1, 0): 130, (0, 1): 400, (1, 1): 300}[tf32, compiled]
        return rate / (1 + sharded) / (1 + (config.precision.compute == "bf16"))

    tuned, _ = search("tune.budget_s=300", speed, GPUS)
    assert "compile=inductor" in tuned.changes and "precision=tf32" not in tuned.changes
    assert any(
        each.change[0] == "without" and each.outcome == "adopted" for each in tuned.decisions
    )


def test_changes_on_many_axes_add_up_and_the_global_batch_stays(search):
    tuned, bench = search("model=gpt", gpu_speed, GPUS)
    assert {"precision=amp", "parallel=ddp", "compile=inductor"} <= set(tuned.changes)
    assert tuned.speedup == approx(21, rel=0.1) and tuned.speedup_ci[0] < tuned.speedup
    assert {resolved.config.train.batch_size for resolved in bench.plans} == {16}
    assert "local_sgd" not in str(bench.plans)
    weak, _ = search("model=gpt train.batch_per_rank=16", gpu_speed, GPUS)
    assert "parallel=ddp" not in weak.changes


def test_what_the_user_set_stays(search):
    _, bench = search("model=vit precision=fp32 dataloader.num_workers=0", gpu_speed, GPUS)
    configs = [resolved.config for resolved in bench.plans]
    assert {(c.precision.name, c.dataloader.num_workers) for c in configs} == {("fp32", 0)}
    assert "cached" in {config.dataloader.name for config in configs}


def test_another_algorithm_wins_only_when_asked(search):
    def verdict(config):
        return "different_algorithm" if config.parallel.loose else "equivalent"

    tuned, _ = search("tune.different_algorithms=true", gpu_speed, GPUS, verdict)
    assert "parallel=local_sgd" in tuned.changes and tuned.parity.verdict == "different_algorithm"


@pytest.mark.parametrize(("steps", "compiles"), [(1000, False), (1_000_000, True)])
def test_compiling_must_pay_back_in_the_planned_run(search, steps, compiles):
    words = f"parallel=single precision=fp32 dataloader.num_workers=8 tune.run_steps={steps}"
    tuned, _ = search(words, lambda config: 4 * gpu_speed(config), GPUS)
    assert ("compile=inductor" in tuned.changes) == compiles
    if compiles:  # 30 s, at 13 ms saved a step
        assert tuned.pays_back_after_steps == approx(2200, rel=0.3)
    else:
        assert "does not repay" in str(tuned.decisions)


def test_a_slower_setting_wins_a_short_run_by_its_quicker_start(composer):
    (_, config), _ = composer.single(["compile=inductor", "tune.run_steps=20"])
    fixed = ["parallel", "precision", "dataloader", "dataloader.num_workers"]
    space = Space(config, fixed, GPUS)
    bench = MadeUpBench(space, gpu_speed, 0, lambda config: "equivalent", 0.001)
    (found := Search(space, bench)).run()
    tuned = conclude(bench.journal, found, space)
    assert tuned.changes == ["compile=none"] and tuned.speedup == approx(1 / 1.5, rel=0.01)
    assert "starts 30.0 s sooner" in tuned.conclusion


def test_cuda_graphs_are_tried_where_the_user_compiles(search):
    def speed(config):
        return 100 + 100 * config.compile.cuda_graphs

    tuned, _ = search("compile=inductor parallel=single precision=fp32", speed, GPUS, noise=0.001)
    assert tuned.changes == ["compile.mode=reduce-overhead"]


def test_a_late_crash_is_not_taken_for_a_lack_of_memory(search, monkeypatch):
    def speed(config):
        return 100 + 100 * (config.precision.name != "fp32")

    words = "parallel=single compile=none dataloader=torch dataloader.num_workers=0"
    monkeypatch.setattr(MadeUpBench, "crash", ((), "confirm"))
    tuned, _ = search(words, speed, noise=0.001)
    assert tuned.status == "failed" and "starting point ended as failed" in tuned.conclusion


def test_the_start_stays_where_the_best_crashes_in_a_race(composer):
    (overrides, config), _ = composer.single(NARROW.split())
    space = Space(config, overrides, CPU)
    speeds = {"fp32": 100, "amp_bf16": 200}
    bench = MadeUpBench(space, lambda c: speeds[c.precision.name], 0, lambda c: "equivalent", 0)
    (found := Search(space, bench)).run()
    found.best.attempts.append(Attempt(["precision=amp"], "search", "", "failed", "A crash.", 1))
    tuned = conclude(bench.journal, found, space)
    assert (tuned.status, tuned.changes) == ("ok", []) and "failed later" in tuned.conclusion


@pytest.fixture
def bench_of(composer, tmp_path, monkeypatch):
    """A real bench whose trials run at 1 sample/s and take no time. Their plans are in `ran`."""

    def make(words, trials=(), warnings=()):
        def run_trial(session, trial, listener):
            bench.ran.append(trial.resolved)
            return Record(
                "ok", None, [], {}, {}, 1, Metrics(samples_per_s=1.0), warnings=list(warnings)
            )

        monkeypatch.setattr(benches, "run_trial", run_trial)
        (overrides, config), _ = composer.single(words.split())
        session = Mock(machine=GPUS, **{"stop.is_set.return_value": False})
        space, journal = Space(config, overrides, GPUS), Tuned("id", "", 100, trials=list(trials))
        bench = benches.Trials(session, space, [], tmp_path, journal, time.monotonic(), Mock())
        bench.ran = []
        bench.rate = lambda purpose, *changes: (
            bench.measure(changes, purpose, 1, needs_s=0, spare_s=0).samples_per_s
        )
        return bench

    return make


@pytest.mark.parametrize(
    ("words", "warmup"),
    [
        ("dataloader.num_workers=3", 2 + 3 * 2),
        ("dataloader=remote dataloader.remote_ranks=2 dataloader.prefetch_factor=4", 2 + 2 * 4),
        ("compile=inductor compile.mode=reduce-overhead", 3),
        ("measure.warmup=15", 15),
    ],
)
def test_a_trial_is_timed_only_once_it_has_settled(bench_of, words, warmup):
    (bench := bench_of(words)).rate("search")
    assert bench.ran[0].warmup == warmup and len(bench.ran[0].window) >= 4


def test_a_resumed_confirmation_pairs_only_trials_that_ran_together(bench_of):
    earlier = [("seed=1", 10), ("", 11), ("precision=amp", 20), ("", 21), ("", 22)]
    trials = [Attempt(w.split(), "confirm", "", "ok", None, 1, rate) for w, rate in earlier]
    bench = bench_of("", trials)
    bench.resume_confirmation(("precision=amp",))
    assert [bench.rate("confirm", "precision=amp") for _ in range(2)] == [20, 1]
    assert [bench.rate("confirm") for _ in range(2)] == [21, 1]


def test_doubts_about_the_confirmation_are_passed_on_once(bench_of):
    load, queue = "Load on the GPU: 2 others.", "The window timed the prefetch queue: 50%."
    bench = bench_of("", warnings=[load, "The timed window is too short to trust: 1.", queue])
    bench.rate("search")
    assert bench.journal.warnings == [load]
    bench.rate("confirm"), bench.rate("confirm")
    assert bench.journal.warnings == [load, f"Confirming the starting point: {queue}"]


@pytest.mark.parametrize("trial_s", some([5, 8, 16, 25, 40]))
@pytest.mark.parametrize("gain", [1, 3])
def test_a_tight_budget_is_spent_and_the_one_that_is_named_will_do(
    search, monkeypatch, trial_s, gain
):
    def speed(config):
        return 100 * (gain if config.precision.name == "amp_bf16" else 1)

    monkeypatch.setattr(MadeUpBench, "trial_s", trial_s)
    words = "model=mlp compile=none parallel=single dataloader=torch tune.budget_s="
    tuned, bench = search(f"{words}90", speed, noise=0.001)
    if tuned.needs_budget_s is None:
        assert "not tried" not in str(tuned.decisions) and bool(tuned.changes) == (gain > 1)
        return
    assert tuned.changes or bench.left_s < 2 * trial_s + 1
    assert f"tune.budget_s={tuned.needs_budget_s}." in tuned.conclusion
    if all(each.outcome == "not tried" for each in tuned.decisions):
        assert "stays" not in tuned.conclusion
    finished, _ = search(f"{words}{tuned.needs_budget_s}", speed, noise=0.001)
    assert finished.needs_budget_s is None and bool(finished.changes) == (gain > 1)


def test_noise_alone_is_seldom_claimed_as_a_gain(search):
    results = search("model=mlp tune.budget_s=60", lambda config: 100, seeds=range(20))
    assert sum(tuned.confirmation is not None for tuned, _ in results) >= 5  # it was tempted
    assert sum(bool(tuned.changes) for tuned, _ in results) <= 1
    assert all(bench.left_s >= 0 for _, bench in results)


def test_a_small_gain_is_mostly_found_through_noise(search):
    def speed(config):
        return (100 + 15 * (config.runtime.channels_last is True)) / config.train.grad_accum**0.1

    results = search("model=vit tune.budget_s=90", speed, seeds=range(10), noise=0.06)
    assert sum("runtime.channels_last=true" in tuned.changes for tuned, _ in results) >= 7


@pytest.mark.parametrize(("amp_rate", "chosen"), [(80, ()), (160, ("precision=amp",))])
def test_a_slow_spell_under_the_best_setting_makes_no_winner(composer, amp_rate, chosen):
    (overrides, config), _ = composer.single(NARROW.split())
    space = Space(config, overrides, CPU)

    def speed(config):
        rate = 100 if config.precision.name == "fp32" else amp_rate
        return rate / 2 if len(bench.plans) <= 2 else rate

    bench = MadeUpBench(space, speed, 0, lambda config: "equivalent", 0)
    (found := Search(space, bench)).run()
    assert found.best.changes == chosen


def test_a_memory_limit_is_met_by_the_first_sound_way(search):
    def speed(config):
        return 100 / config.train.grad_accum / (1 + bool(config.train.activation_checkpointing))

    def with_batch_norm(config):
        return "equivalent" if config.train.grad_accum == 1 else "different_algorithm"

    words = "parallel=single precision=fp32 compile=none dataloader=torch runtime.threads=8 "
    words += "dataloader.num_workers=0 tune.memory_mb="
    tuned, _ = search(f"{words}90", speed)
    assert tuned.changes == ["train.grad_accum=2"] and tuned.speedup == approx(0.5, rel=0.1)
    tuned, _ = search(f"{words}90", speed, verdict=with_batch_norm)
    assert tuned.changes == ["train.activation_checkpointing=selective"]
    assert tuned.decisions[0].outcome == "refused"
    tuned, _ = search(f"{words}1", speed)
    assert tuned.status == "failed" and "fits in memory" in tuned.conclusion


def test_a_faster_setting_that_does_not_fit_gets_a_smaller_micro_batch(search):
    def speed(config):
        compiled = config.compile.name == "inductor"
        return None if compiled and config.train.grad_accum < 2 else 100 + 100 * compiled

    words = "parallel=single precision=fp32 dataloader=torch dataloader.num_workers=0"
    assert set(search(words, speed, GPUS)[0].changes) >= {"compile=inductor", "train.grad_accum=2"}


@pytest.mark.parametrize(
    "words",
    some(
        [
            "model=vit dataloader.num_workers=0 train.batch_size=32",
            "experiment=shakespeare_char optimizer.lr=1e-4 parallel=ddp seed=3",
            "model=custom model._target_=a.B +model.name='007' data=custom data._target_=a.C",
        ],
        3,
    ),
)
def test_commands_and_presets_compose_to_what_was_measured(composer, tmp_path, words):
    (overrides, config), _ = composer.single(words.split())
    space, changes = Space(config, overrides, GPUS), ()
    for _ in range(3):
        for move in random.Random(0).sample(moves := space.moves(changes, None), len(moves)):
            changes = space.reach(changes, move.words) or changes
    line, wanted = merged(overrides, changes), space.config(changes)
    assert len(changes) >= 3 and composer.single(line)[0][1] == wanted
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/tuned.yaml").write_text(as_experiment(line, wanted))
    assert Composer(tmp_path).single(["experiment=tuned"])[0][1] == wanted


@pytest.mark.parametrize("name", some(["tuned", "mine"]))
def test_a_preset_keeps_what_the_users_own_preset_set(tmp_path, name):
    for folder in ("own", "out"):
        (tmp_path / folder / "experiment").mkdir(parents=True)
    options = "[override /model: resnet50, override /optimizer: sgd, override /parallel: hsdp]"
    text = f"defaults: {options}\nmode: tune\ntrain: {{clip: 2}}"
    (tmp_path / f"own/experiment/{name}.yaml").write_text(text)
    (words, config), _ = Composer("own").single([f"experiment={name}", "precision=amp"])
    (tmp_path / "out/experiment/tuned.yaml").write_text(as_experiment(words, config))
    assert Composer("out").single(["experiment=tuned"])[0][1] == replace(config, mode="train")


@pytest.mark.parametrize("word", ["prefetch_factor=4", "num_workers=-1", "num_workers=0"])
def test_a_loaders_plain_pytorch_runs(word):
    import torch

    names = {"torch": torch, "dataset": [0], "batch_size": 1, "num_workers": 1}
    exec("\n".join(plain_pytorch([f"dataloader.{word}"])), names)
    assert bool(names["loader"].num_workers) == (word != "num_workers=0")


@pytest.mark.parametrize("machine", [CPU, GPUS])
def test_every_move_has_plain_pytorch_that_parses(composer, machine):
    words = ["model=vit", "parallel=ddp", "dataloader.num_workers=2", "train.grad_accum=2"]
    (_, config), _ = composer.single([*words, "tune.different_algorithms=true"])
    for move in Space(config, [], machine).moves((), None):
        lines = "\n".join(plain_pytorch(move.words))
        assert lines and not any(slip in lines for slip in ("null", "=auto", "powersgd_c")), move
        compile(lines, "recipe", "exec")


NARROW = (
    "parallel=single compile=none runtime.threads=1 runtime.matmul=stock dataloader=torch "
    "dataloader.num_workers=0"
)
"""Any key that is left free can win a real race by noise."""


def paced(words, budget_s=120):
    model = own("Paced", "Pictures", "zoo_tuning")
    options = f"mode=tune tune.budget_s={budget_s} hydra.run.dir=out".split()
    return merged(
        [*model, "data._target_=zoo_planted.Pictures", *NARROW.split()], options + words.split()
    )


@pytest.fixture(autouse=True)
def _short_trials(monkeypatch):
    monkeypatch.setattr("trainspeed.modes.tune.trials.LONGEST_WINDOW_S", 0.1)


def test_a_real_gain_is_confirmed_logged_and_runs_as_given(command):
    outcome = command(*paced("+model.amp=right train.grad_accum=1 wandb.mode=offline"))
    tuned = Tuned.load(Path("out"))
    assert outcome.status == 0 and tuned.changes == ["precision=amp"]
    assert tuned.parity.verdict == "reduced_precision" and "torch.autocast" in outcome.out
    confirming = [each.overrides for each in tuned.trials if each.purpose == "confirm"]
    assert confirming[:4] == [["precision=amp"], [], [], ["precision=amp"]]
    ratios = [
        a / b for a, b in zip(tuned.confirmation.rates, tuned.confirmation.start_rates, strict=True)
    ]
    assert tuned.speedup == approx(math.prod(ratios) ** (1 / len(ratios))) and tuned.speedup > 1.5
    assert "What each change added" in Path("out/tune.html").read_text()
    runs = sorted(Path("out/wandb").glob("offline-run-*"))
    assert len({run.name.split("-")[3] for run in runs}) == len(tuned.trials) + 1
    logged = [str(read_offline(run)) for run in runs]
    assert sum("sweep/results" in text for text in logged) == 1
    checked = [each for each in tuned.trials if each.overrides == ["precision=amp"]]
    assert sum("reduced_precision" in text for text in logged) >= len(checked) > 0

    quick = "train.steps=2", "wandb.mode=disabled"
    assert command(*shlex.split(tuned.command)[2:], *quick, "hydra.run.dir=a").status == 0
    assert command("--config-dir", "out", "experiment=tuned", *quick, "hydra.run.dir=b").status == 0
    configs = [json.loads(Path(run, "result.json").read_text())["config"] for run in "ab"]
    assert configs[0] == configs[1] and configs[0]["precision"]["name"] == "amp"


def test_a_faster_setting_with_wrong_gradients_is_refused_and_the_start_stays(command):
    outcome = command(*paced("+model.amp=wrong train.grad_accum=1"))
    tuned = Tuned.load(Path("out"))
    (refused,) = [each for each in tuned.decisions if each.outcome == "refused"]
    assert refused.change == ["precision=amp"] and refused.speedup > 1.5
    assert "mismatch" in refused.reason and refused.reason in outcome.out
    assert (outcome.status, tuned.changes, tuned.speedup) == (0, [], 1)


@pytest.mark.slow
def test_the_diagnosis_leads_and_an_interrupted_tuning_goes_on(command, monkeypatch):
    words = [
        w for w in paced("+data.wait_ms=50 precision=fp32 train.grad_accum=1") if "workers" not in w
    ]
    words += ["dataloader.prefetch_factor=1"]
    monkeypatch.setattr("trainspeed.modes.tune.search.RACE_PLACES", ())  # for brevity

    def interrupt():
        wait_until(Path("out/trials/3").exists)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    outcome = command(*words)
    before = Tuned.load(Path("out"))
    assert outcome.status == 130 and "To go on" in outcome.out and before.status == "interrupted"
    assert command(*words).status == 0
    tuned = Tuned.load(Path("out"))
    assert tuned.trials[: len(before.trials)] == before.trials and tuned.spent_s > before.spent_s
    assert [each.purpose for each in tuned.trials if not each.overrides].count("diagnose") == 1
    assert "workers are enough" in tuned.decisions[0].reason and tuned.confirmation
    assert command(*words).status == 0 and Tuned.load(Path("out")).trials == tuned.trials
    outcome = command(*words, "seed=1")
    assert outcome.status == 2 and "other settings" in outcome.err


@pytest.mark.slow
def test_a_start_that_runs_out_of_memory_is_split(command):
    words = "+model.most_samples=1 train.batch_size=2 precision=fp32"
    assert command(*paced(words)).status == 0
    tuned = Tuned.load(Path("out"))
    assert tuned.changes == ["train.grad_accum=2"] and tuned.speedup is None
    assert "fits in memory" in tuned.conclusion


def test_a_trial_that_would_outlast_the_budget_is_ended(command):
    outcome = command(*paced("+model.slow_start=100000", budget_s=2))
    assert outcome.status == 1 and "Raise tune.budget_s" in outcome.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("mode=tune tune.budget_s=0", "above 0"),
        ("tune.budget_s=5", "for mode=tune"),
        ("mode=tune dataloader=replay", "real training"),
        ("mode=tune train.resume=x", "hydra.run.dir"),
        ("mode=tune model=custom data=custom model._target_=no.Net data._target_=no.Data", "no."),
    ],
)
def test_a_wrong_command(command, words, cause):
    outcome = command(*words.split())
    assert outcome.status == 2 and cause in outcome.err


@pytest.mark.parametrize(("mode", "remedy"), [("report", "tune.html"), ("diagnose", "trials/1")])
def test_a_tuning_is_not_read_as_a_sweep_or_as_traces(command, mode, remedy):
    Tuned("id", "digest", 1).save(Path("tuned"))
    status, _, error = command(f"mode={mode}", "path=tuned")
    assert status == 2 and remedy in error


@pytest.mark.parametrize(("changes", "shown"), [(["a=1"], "adopted"), ([], "not confirmed")])
def test_a_change_is_shown_as_adopted_only_where_it_stands(changes, shown):
    decisions = [stored.Decision(["a=1"], "adopted", "", 2.0)]
    tuned = Tuned("id", "digest", 1, status="ok", changes=changes, decisions=decisions)
    assert f">{shown}<" in render_tuning(tuned)


def test_a_format_1_tuning_still_loads(tmp_path):
    tuned = Tuned.load(shutil.copytree(ROOT / "tests/fixtures/tune-v1", tmp_path / "old"))
    assert tuned.changes == ["precision=amp"] and tuned.trials[0].purpose == "diagnose"


def test_the_manual_has_every_field_and_key():
    manual = (ROOT / "docs/tuning.md").read_text()
    classes = Tuned, Attempt, stored.Decision, stored.Confirmation
    names = [field.name for cls in classes for field in fields(cls)]
    names += [f"tune.{field.name}" for field in fields(Tuning)]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_a_stalled_trial_does_not_push_out_the_sound_ones():
    timed = [(500, 1), (460, 1.1), (50, 10), (900, 0.05)]
    attempts = [Attempt([], "confirm", "", "ok", None, 2, rate, s, 1, 0) for rate, s in timed]
    assert Candidate((), attempts).rates == [500, 460, 50]
