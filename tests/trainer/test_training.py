"""The loop, its precisions and its figures, against a hand-written loop or a formula."""

import math
from pathlib import Path

import by_hand
import pytest
import torch
from by_hand import BATCH, SGD, net
from pytest import approx
from safetensors.torch import load_file
from support import TINY_GPT, falls, own, some


@pytest.mark.parametrize(
    "setting",
    some(
        [
            "",
            "parallel=dp",
            "train.grad_accum=4",
            "parallel=ddp",
            "parallel=ddp train.grad_accum=2 parallel.bucket_mb=0.001",
            "parallel=ddp train.grad_accum=2 parallel.static_graph=true",
            "train.activation_checkpointing=true optimizer.fused=false",
            "compile=script runtime.gc=stock runtime.allocator=stock runtime.pin_cores=true",
        ]
    ),
)
def test_fp32_gives_the_losses_and_norms_of_a_hand_written_loop(train, setting):
    model, losses, norms = by_hand.loop(clip=1.0)
    record = train(*net("Net", *SGD, "train.clip=1", "train.eval_every=15", *setting.split()))
    assert max(norms) > 1 > min(norms)
    assert record.losses == approx(losses, abs=1e-5)
    assert record.grad_norms == approx(norms, abs=1e-5)
    assert [evaluation["step"] for evaluation in record.evaluations] == [15, 20]
    assert record.metrics.val_loss == approx(by_hand.validation_loss(model), abs=1e-5)


def test_adamw_with_warm_up_and_cosine_decay_equals_a_hand_written_loop(train):
    def lr(step):
        if step < 4:
            return 0.01 * (step + 1) / 4
        return 0.001 + 0.009 * (1 + math.cos(math.pi * (step - 4) / 16)) / 2

    def adamw(parameters):
        return torch.optim.AdamW(parameters, betas=(0.8, 0.9), weight_decay=0.3)

    keys = "lr=0.01 min_lr=0.001 warmup_steps=4 schedule=cosine betas=[0.8,0.9] weight_decay=0.3"
    record = train(*net("Net", *(f"optimizer.{key}" for key in keys.split())))
    assert record.losses == approx(by_hand.loop(optimizer=adamw, lr=lr)[1], abs=1e-5)


def test_inductor_gives_the_same_losses_and_reports_its_time_apart(train):
    record = train(*net("Net", *SGD, "compile=inductor", "parallel=ddp", "train.grad_accum=2"))
    assert record.losses == approx(by_hand.loop()[1], abs=1e-5)
    assert record.metrics.compile_s > 0
    assert not any("Recompiled" in warning for warning in record.warnings)


@pytest.mark.slow
def test_the_compile_cache_never_serves_another_attention_back_end(train):
    def fused(backend):
        more = (
            "compile=inductor",
            f"runtime.attention={backend}",
            "profiler=basic",
            "profiler.top=99",
        )
        return any("flash" in row["name"] for row in train(*net("Attends", *more)).operators)

    assert [fused("flash"), fused("math")] == [True, False]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_rate_of_a_sleeping_model_is_the_true_one(train, ranks):
    layout = ["parallel=ddp", f"parallel.nproc={ranks}"]
    chosen = net(
        "Sleeper", *layout, "measure.warmup=4", "measure.mfu=false", steps=44, seconds=0.02
    )
    metrics = train(*chosen).metrics
    began = [float(line) for line in Path(f"began-{ranks - 1}").read_text().split()]
    began = began[-44:]  # the dry runs come first
    assert metrics.samples_per_s == approx(39 * BATCH / (began[43] - began[4]), rel=0.03)
    assert metrics.samples_per_s < BATCH / (0.02 * ranks)  # the slowest rank sets the pace
    assert metrics.step_ms_p95 >= metrics.step_ms_p50 > 20 * ranks


def test_tokens_and_mfu_follow_from_the_rate(train):
    m = train(*TINY_GPT, "train.steps=6", "parallel=ddp").metrics
    assert m.tokens_per_s == approx(16 * m.samples_per_s)
    assert m.flops_per_sample == 16 * (6 * (2 * 12 * 32**2 + 256 * 32) + 12 * 2 * 32 * 16)
    assert m.mfu == approx(m.flops_per_sample * m.samples_per_s / m.peak_flops)


@pytest.mark.parametrize("precision", ["amp", "amp_fp16", "bf16", "bf16_master"])
def test_16_bits_round_and_still_follow_fp32(train, precision):
    _, losses, norms = by_hand.loop(steps=8, clip=1.0)
    more = f"precision={precision}", "train.clip=1", "train.grad_accum=2"
    record = train(*net("Net", *SGD, *more, "precision.cpu_kernels=fp32", steps=8))
    assert record.losses == approx(losses, abs=0.02) and record.losses != approx(losses, abs=1e-6)
    assert record.grad_norms == approx(norms, rel=0.03)
    assert any("emulated" in note for note in record.notes)


@pytest.mark.slow
def test_master_weights_keep_updates_that_bf16_loses(train):
    def gain(precision):
        more = f"precision={precision}", "optimizer=sgd", "optimizer.lr=1e-4", "train.eval_every=1"
        losses = [e["loss"] for e in train(*net("Net", *more, steps=100)).evaluations]
        return losses[0] - losses[-1]

    exact = gain("fp32")
    assert gain("bf16_master") == approx(exact, rel=0.3)
    assert gain("bf16") < exact / 3


@pytest.mark.parametrize("parallel", some(["ddp", "zero1", "fsdp"], 3))
def test_fp16_counts_the_steps_that_it_skips(train, parallel):
    record = train(*net("Overflows", "precision=amp_fp16", f"parallel={parallel}", "train.clip=1"))
    assert 0 < record.metrics.skipped_steps == record.grad_norms.count(None) < 10
    assert falls(record.losses)


def test_a_skipped_first_step_leaves_no_garbage_in_the_momentum(train):
    fused, plain = (
        train(*net("Net", *SGD, "precision=amp_fp16", "precision.loss_scale=1e7", choice))
        for choice in ("optimizer.fused=true", "optimizer.fused=false")
    )
    assert fused.grad_norms[0] is None and fused.losses == approx(plain.losses, abs=2e-3)


def test_a_loss_that_is_not_finite_ends_the_trial(train):
    record = train(*net("Net", "optimizer=sgd", "optimizer.lr=1e30"), status="diverged")
    assert "Lower optimizer.lr" in record.error and record.metrics.samples_per_s is None


def test_a_run_can_change_its_precision_and_evaluate_in_another(train):
    more = ["precision=amp", "precision.switch_at=2", "precision.switch_to=fp32"]
    more += [
        "train.eval_every=4",
        "train.eval_precision=amp_fp16",
        "+callbacks.a._target_=zoo.Dtypes",
    ]
    record = train(*net("Net", *more, steps=4))
    assert [row["training"] for row in record.logged if "training" in row] == [2, 2, 4, 4]
    assert {row["evaluation"] for row in record.logged if "evaluation" in row} == {2}
    assert record.metrics.mfu is None


@pytest.mark.parametrize("parallel", ["single", "ddp", "fsdp", "tp"])
def test_forward_only_changes_nothing_and_counts_the_forward_pass(train, parallel):
    frozen = by_hand.loop(optimizer=lambda weights: torch.optim.SGD(weights, lr=0), steps=4)[1]
    more = "train.forward_only=true", f"parallel={parallel}"
    record = train(*net("Splittable", *more, steps=4, dropout=0.5))
    assert record.losses == approx(frozen, abs=1e-5)
    assert record.metrics.flops_per_sample == 2 * (2 * 2 * 16 * 32 + 16 * 4)


@pytest.mark.parametrize(("after", "steps", "parallel"), [(5, 5, "ddp"), (1, 3, "single")])
def test_a_callback_can_end_the_run(train, tmp_path, after, steps, parallel):
    words = *own("Net", "points"), "train.batch_size=8", "measure.warmup=2", f"parallel={parallel}"
    whole = train(*words, f"train.steps={steps}")
    enough = "+callbacks.a._target_=zoo.Enough", f"+callbacks.a.after={after}"
    ended = train(*words, "train.steps=50", *enough)
    assert (ended.losses, ended.weights_step) == (whole.losses, steps)
    assert ended.metrics.timed_steps == steps - 2
    assert ended.metrics.samples_per_s == approx(8 * (steps - 2) / ended.metrics.window_s)
    first, second = (tmp_path / f"run-{n}/model.safetensors" for n in (1, 2))
    torch.testing.assert_close(load_file(first), load_file(second), atol=0, rtol=0)


def test_callbacks_see_whole_weights_on_every_rank(train, tmp_path):
    more = "+callbacks.watch._target_=zoo.Watch", "+callbacks.watch.every=3", "parallel=fsdp"
    record = train(*net("Net", *SGD, *more, steps=7))
    norms = [by_hand.loop(steps=steps)[0].head.weight.norm().item() for steps in (3, 6)]
    assert record.logged == [
        {"step": 0, "started": 2},
        {"step": 3, "head_norm": approx(norms[0])},
        {"step": 6, "head_norm": approx(norms[1])},
    ]
    assert [file.read_text() for file in tmp_path.glob("run-1/ended-*")] == ["7", "7"]


@pytest.mark.parametrize(
    ("words", "message"),
    some(
        [
            ("+callbacks.a.every=2", "callbacks.a names no class"),
            ("+callbacks.a._target_=zoo.points", "has none of on_start"),
            ("+callbacks.a._target_=zoo.Watch +callbacks.a.every=0", "whole number"),
            ("parallel=ddp parallel.sync_batch_norm=true", "has no BatchNorm"),
            ("precision=fp8 +model.hidden=7", "no linear layer"),
            ("train.activation_checkpointing=true +model.layers=1", "needs repeated blocks"),
            ("parallel=tp", "has no tensor plan"),
            ("parallel=pp", "cannot be cut into stages"),
        ]
    ),
)
def test_what_only_the_built_model_shows_is_refused_before_training(command, words, message):
    status, _, err = command(*own("Net", "points"), *words.split())
    assert status == 2 and message in err and "Traceback" not in err


@pytest.mark.slow
def test_activation_checkpointing_saves_memory(train):
    def peak(*more):
        wide = net("Net", "train.batch_size=8192", "measure.mfu=false", *more, steps=2)
        return train(*wide, "+model.hidden=1100", "+model.layers=8").metrics.peak_memory_mb

    activations_mb = 8 * 8192 * 1100 * 4 / 2**20  # past 32 MB each, malloc always gives them back
    stock = "runtime.allocator=stock"
    assert peak(stock) - peak(stock, "train.activation_checkpointing=true") > activations_mb / 2


def test_recomputed_blocks_count_each_batch_once_in_their_running_statistics(train):
    chosen = net("Normed", *SGD, "train.eval_every=4", steps=4)
    recomputed = train(*chosen, "train.activation_checkpointing=true")
    assert recomputed.metrics.val_loss == approx(train(*chosen).metrics.val_loss, abs=1e-6)


def test_a_layer_with_only_lazy_buffers_trains(train):
    lazy, plain = (train(*net("stack", steps=3, first=first)) for first in ("lazy", "plain"))
    assert lazy.losses == plain.losses


@pytest.mark.parametrize(
    ("words", "message"),
    some(
        [
            (["model=custom", "model._target_=zoo.sparse", "data=text"], "no sparse gradients"),
            (net("stack", "parallel=pp", first="frozen"), "stage 0 is frozen"),
            (net("lazy", "parallel=fsdp", "parallel.meta_init=true"), "size of a Lazy"),
        ]
    ),
)
def test_a_model_that_the_setting_cannot_train_is_refused(command, words, message):
    status, _, err = command(*words)
    assert status == 2 and message in err and "Traceback" not in err


@pytest.mark.parametrize("loss", ["null", "zoo.WeightedLoss"])
def test_ignored_targets_are_weighted_on_any_split_of_the_batch(train, loss):
    common = net("Net", *SGD, "data._target_=zoo.half_labelled", f"train.loss={loss}", steps=5)
    one, split = train(*common), train(*common, "parallel=ddp", "train.grad_accum=2")
    assert split.losses == approx(one.losses, abs=1e-5)
    assert train(*common, "precision=bf16_master").losses == approx(one.losses, abs=0.02)
