"""With no key set, a run that ends early leaves what it has learnt, and goes on from there."""

import os
import signal
from pathlib import Path

import by_hand
import pytest
import torch
from by_hand import SGD, net
from pictures import class_folders
from pytest import approx
from safetensors.torch import load_file
from support import cases, some

from trainspeed import load_run
from trainspeed.config.machine import Machine
from trainspeed.config.resolve import resolve
from trainspeed.config.schema import Config, Precision, Training
from trainspeed.launch import stop as stopping
from trainspeed.protocol import Evaluated
from trainspeed.results.checkpoints import saved
from trainspeed.trial.checkpoints import saves_every_s, what_is_saved
from trainspeed.trial.divergence import doubts, why_unsound


def plain(*more, steps=8, model="Splittable", **arguments):
    return net(model, *SGD, "measure.mfu=false", *more, steps=steps, **arguments)


def keys(node, target, **arguments):
    own = [f"+{node}.{name}={value}" for name, value in arguments.items()]
    return [f"++{node}._target_=zoo_saving.{target}", *own]


def signals(name, **more):
    return keys("callbacks.a", "Signals", supervisor=os.getpid(), name=name, **more)


def steps_saved(run="run"):
    return [int(folder.name[5:]) for folder in saved(Path(run))]


def assert_weights_of_step(step):
    assert load_run("run").weights_step == step
    wanted = by_hand.loop(steps=step)[0].state_dict()
    torch.testing.assert_close(load_file("run/model.safetensors"), wanted, atol=1e-4, rtol=0)


def assert_goes_on(train, words):
    Path("mended").touch()
    resumed, whole = train(*words, "train.resume=run"), train(*words)
    assert resumed.resumed_from
    assert (resumed.losses, resumed.evaluations) == (whole.losses, whole.evaluations)


@pytest.mark.parametrize(
    ("name", "parallel"), some([("SIGINT", "single"), ("SIGTERM", "fsdp"), ("SIGHUP", "single")])
)
def test_a_signal_leaves_a_checkpoint_and_the_weights(command, train, name, parallel):
    words = plain(f"parallel={parallel}", *signals(name), steps=60)
    status, out, err = command(*words, "hydra.run.dir=run")
    [step] = steps_saved()
    assert status == 130 and "Weights: " in out and f"saved at step {step}. To go on" in err
    assert len(load_run("run").losses) == step < 60
    assert_weights_of_step(step)
    assert_goes_on(train, words)


def test_a_second_ctrl_c_stops_at_once(command):
    status, out, _ = command(*plain(*signals("SIGINT", hang=True)), "hydra.run.dir=run")
    assert status == 130 and "a second Ctrl-C stops at once" in out
    assert not steps_saved()


def test_only_a_later_ctrl_c_is_a_second_one(monkeypatch):
    stop, times = stopping.Stop(), iter([0, 0.01, 5, 6])
    monkeypatch.setattr(stopping.time, "monotonic", times.__next__)
    for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
        stop.on_signal(number, None)
        stop.set(signal.SIGINT, urgent=False)  # as each node passes it on
        assert stop.is_set() and not stop.is_urgent()
    stop.on_signal(signal.SIGINT, None)
    monkeypatch.undo()
    assert stop.is_urgent()


@pytest.mark.parametrize(
    "setting",
    cases(
        [
            "parallel=single",
            "parallel=ddp",
            "parallel=fsdp dataloader.num_workers=1",
            "parallel=zero1",
            "parallel=zero1 dataloader=remote",
            "parallel=single dataloader=remote",
            "parallel=pp",
            "parallel=tp",
        ],
        lambda setting: setting in ("parallel=single", "parallel=ddp"),
    ),
)
def test_a_sample_that_cannot_be_read_costs_no_step(train, setting):
    """Sample 60 is in the fourth batch, and with two ranks in the second one's share."""
    words = plain(*setting.split(), *keys("data", "damaged", train=60), dropout=0.3)
    record = train(*words, folder="run", status="failed")
    assert "image file is truncated" in record.error and "saved at step 3" in record.error
    assert steps_saved() == [3] and len(record.losses) == record.weights_step == 3
    assert_goes_on(train, words)


@pytest.mark.parametrize("loader", ["torch", "fast"])
def test_a_truncated_image_costs_no_step(command, loader):
    class_folders(Path("pets"), each=20)
    file = min(Path("pets/bee").glob("*.jpg"))
    file.write_bytes(file.read_bytes()[:-300])
    words = (
        "model=vit model.layers=1 model.width=16 data.size=16 data.path=pets data.val_fraction=0"
    )
    more = "train.batch_size=2 dataloader.shuffle=false measure.mfu=false hydra.run.dir=run"
    status, _, err = command(*words.split(), *more.split(), f"dataloader={loader}")
    done = len(load_run("run").losses)
    assert status != 0 and file.name in err and f"saved at step {done}" in err
    assert steps_saved() == [done] and done >= 10 and load_run("run").weights_step == done


def test_a_bad_sample_past_the_last_step_is_no_error(train):
    train(*plain("parallel=ddp", *keys("data", "damaged", train=60), steps=3))


def test_a_killed_loader_worker_costs_no_step(train):
    words = plain("dataloader.num_workers=1", *keys("data", "damaged", train=90, kill=True))
    record = train(*words, folder="run", status="failed")
    assert record.killed and steps_saved() == [len(record.losses)]
    assert_goes_on(train, words)


@pytest.mark.parametrize(("parallel", "sample"), some([("single", 0), ("ddp", 9)]))
def test_a_validation_sample_that_cannot_be_read_costs_no_step(train, parallel, sample):
    bad = keys("data", "damaged", validation=sample)
    words = plain(f"parallel={parallel}", "train.eval_every=4", *bad)
    record = train(*words, folder="run", status="failed")
    assert "truncated" in record.error and not record.evaluations and steps_saved() == [4]
    assert_goes_on(train, words)


@pytest.mark.parametrize("parallel", some(["single", "ddp"]))
def test_a_stop_does_not_wait_for_an_evaluation(command, train, parallel):
    slow = keys("data", "long_validation", supervisor=os.getpid())
    words = plain(f"parallel={parallel}", "train.eval_every=4", *slow)
    assert command(*words, "hydra.run.dir=run").status == 130
    assert steps_saved() == [4] and not load_run("run").evaluations
    assert_goes_on(train, words)


@pytest.mark.parametrize("parallel", ["single", "ddp"])
@pytest.mark.parametrize("at", [5, "end"])
def test_a_callback_that_fails_leaves_the_weights(train, parallel, at):
    words = plain(f"parallel={parallel}", *keys("callbacks.a", "Slips", at=at))
    record = train(*words, folder="run", status="failed")
    assert record.error.startswith("Rank") and "a slip" in record.error
    assert_weights_of_step(8 if at == "end" else len(record.losses))


@pytest.mark.parametrize("parallel", ["single", "ddp"])
def test_a_last_evaluation_that_fails_leaves_the_weights(train, parallel):
    words = plain(f"parallel={parallel}", "train.eval_every=8")
    words += [*keys("model", "FailsInEvaluation"), "train.batch_size=16"]
    assert "batch is short" in train(*words, folder="run", status="failed").error
    assert_weights_of_step(8)


def test_an_error_within_a_step_leaves_the_weights_and_no_checkpoint(train):
    train(*plain(*keys("model", "FailsInStep4")), folder="run", status="failed")
    assert_weights_of_step(3)
    assert not steps_saved()


def test_what_a_callback_does_to_the_weights_is_exported(train):
    train(*plain(*keys("callbacks.a", "Zeroes")), folder="run")
    assert not load_file("run/model.safetensors")["head.bias"].any()


@pytest.mark.parametrize("parallel", some(["single", "ddp"]))
def test_the_clock_saves_a_checkpoint(train, parallel):
    words = plain(f"parallel={parallel}", *keys("callbacks.a", "Waits"), steps=60, dropout=0.3)
    record = train(*words, "train.checkpoint_minutes=0.002", folder="run", status="failed")
    assert "To go on" in record.error
    assert_goes_on(train, [*words, "train.checkpoint_minutes=15"])


def test_only_a_run_by_itself_saves_unasked(train):
    record = train(*plain(), folder="run")
    assert record.effective["train"]["checkpoint_minutes"] == 15
    assert not Path("run/checkpoints").exists()
    in_a_sweep = resolve(Config(), Machine(2, True))
    assert saves_every_s(in_a_sweep) is what_is_saved(in_a_sweep, alone=False) is None


@pytest.mark.parametrize(
    ("parallel", "cause"),
    cases(
        [(p, c) for p in ("local_sgd", "async_ps", "deepspeed") for c in ("stop", "data", "clock")],
        lambda parallel, cause: parallel == "local_sgd",
    ),
)
def test_a_strategy_with_no_checkpoints_leaves_its_weights(command, parallel, cause):
    words = {
        "stop": signals("SIGTERM"),
        "data": keys("data", "damaged", train=28),
        "clock": ["train.checkpoint_minutes=0.002", *keys("callbacks.a", "Waits")],
    }[cause]
    status, *_ = command(*plain(f"parallel={parallel}", *words, steps=200), "hydra.run.dir=run")
    assert status == (130 if cause == "stop" else 1) and not steps_saved()
    weights, first = load_file("run/model.safetensors"), by_hand.loop(steps=0)[0].state_dict()
    assert weights.keys() == first.keys()
    assert not torch.equal(weights["head.weight"], first["head.weight"])
    if cause == "data":
        assert len(load_run("run").losses) == 1


@pytest.mark.slow
def test_a_slow_disk_is_no_hang(train):
    slow = "hang_timeout=3", "train.checkpoint_every=8", *keys("callbacks.a", "SlowDisk", seconds=4)
    train(*plain(*slow), folder="run")
    assert steps_saved() == [8] and Path("save_weights").exists() and Path("checksum").exists()
    assert_weights_of_step(8)


def test_a_timed_checkpoint_that_cannot_be_written_is_a_warning(train):
    Path("run").mkdir()
    Path("run/checkpoints").symlink_to("/nowhere/at/all")
    slow = "+callbacks.a._target_=zoo_saving.Waits", "train.checkpoint_minutes=0.002"
    record = train(*plain(*slow, "train.export=false", steps=30), folder="run")
    assert any("could not be saved. Cannot write" in text for text in record.warnings)
    assert record.losses == approx(by_hand.loop(steps=30)[1], abs=1e-4)


def test_a_run_says_what_it_trains_and_each_evaluation(command):
    _, out, _ = command(*plain("train.eval_every=4", model="Net"))
    lines = [" ".join(line.split()) for line in out.splitlines()]
    count = sum(weight.numel() for weight in by_hand.loop(steps=0)[0].parameters())
    assert lines[1].startswith("model") and lines[1].endswith(f"Net, {count:,} parameters")
    assert lines[2] == "data zoo.points, 100 samples, and 23 for validation"
    assert lines[3] == "optimizer sgd, lr 0.1, momentum 0.9"
    assert lines[4].startswith("loss") and "cross" in lines[4]
    for step in (4, 8):
        loss = by_hand.validation_loss(by_hand.loop(steps=step)[0])
        (line,) = [line for line in lines if line.startswith(f"step {step}: validation loss")]
        assert float(line.split()[4].rstrip(",")) == approx(loss, abs=1e-4)


def test_fp16_that_skips_its_steps_is_not_ok(train):
    words = plain("precision=amp_fp16", "precision.loss_scale=1e30", steps=20)
    record = train(*words, folder="run", status="diverged")
    assert "overflowed in 20 of 20" in record.error and record.metrics.samples_per_s is None
    assert record.weights_step == 20


def test_a_validation_loss_of_nan_is_not_ok(command):
    words = plain("train.eval_every=4", *keys("data", "with_nan"))
    status, out, err = command(*words, "hydra.run.dir=run")
    assert status == 1 and "diverged: The validation loss is not finite" in err
    assert "step 4: validation loss nan" in out
    assert_weights_of_step(8)


@pytest.mark.parametrize(
    ("skipped", "steps", "verdict"),
    [(3, 60, "ok"), (4, 6, "doubt"), (6, 6, "unsound"), (9, 17, "unsound"), (500, 1000, "ok")],
)
def test_a_few_first_skipped_steps_are_sound(skipped, steps, verdict):
    config = Config(train=Training(steps=steps), precision=Precision("amp_fp16"))
    resolved = resolve(config, Machine(2, True))
    unsound, doubt = why_unsound(resolved, skipped, []), doubts(resolved, skipped, [])
    assert verdict == ("unsound" if unsound else "doubt" if doubt else "ok")


def test_an_earlier_validation_loss_of_nan_is_a_warning():
    resolved = resolve(Config(), Machine(2, True))
    evaluations = [Evaluated(4, float("nan"), None, 9), Evaluated(8, 1.0, None, 9)]
    assert not why_unsound(resolved, None, evaluations)
    assert "at step 4" in doubts(resolved, None, evaluations)[0]


@pytest.mark.parametrize("parallel", ["single", "ddp"])
def test_code_that_looks_for_torchrun_runs(train, parallel):
    record = train(*plain(f"parallel={parallel}", *keys("model", "as_accelerate_would")))
    assert record.losses == approx(by_hand.loop(steps=8)[1], abs=1e-5)
