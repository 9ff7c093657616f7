"""A recipe by keys gives a hand-written loop's losses and weights, however it is spread."""

import json

import pytest
import torch
import zoo
import zoo_recipes
from pytest import approx
from safetensors.torch import load_file
from support import cases, some
from torch.nn import functional as F
from torch.optim import lr_scheduler
from zoo_recipes import IN_ORDER, KILLED, NET, RECIPES, STEPS, batches, plain_loop

from trainspeed import UsageError
from trainspeed.trainer.loss.reductions import Reductions

BY_NAME = {loop.__name__: loop for loop in RECIPES}
PLAIN = [*NET.split(), *IN_ORDER]
LAYOUTS = [
    "",
    "train.grad_accum=2",
    "parallel=ddp",
    "parallel=zero1 train.grad_accum=2",
    "parallel=fsdp",
]
QUICK = {("adadelta", "parallel=ddp"), ("one_cycle", LAYOUTS[3]), ("gan", "parallel=ddp")}


def words_for(name, layout=""):
    return [*RECIPES[BY_NAME[name]].split(), *IN_ORDER, *layout.split()]


def assert_same(record, folder, losses, weights):
    assert record.losses == approx(losses, abs=1e-4)
    torch.testing.assert_close(load_file(folder / "model.safetensors"), weights, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "layout"),
    cases(
        [(n, each) for n in BY_NAME for each in LAYOUTS], lambda *row: not row[1] or row in QUICK
    ),
)
def test_a_recipe_gives_the_plain_loops_numbers(train, tmp_path, name, layout):
    record = train(*words_for(name, layout))
    assert record.facts["steps"] == STEPS
    assert_same(record, tmp_path / "run-1", *BY_NAME[name]())


@pytest.mark.parametrize(
    ("name", "layout"),
    cases(
        [(n, each) for n in BY_NAME for each in ("", "parallel=ddp")],
        lambda name, layout: not layout and name in ("one_cycle", "own_step"),
    ),
)
def test_so_it_does_across_a_kill_and_a_resume(train, tmp_path, name, layout):
    folder = tmp_path / "run"
    train(*words_for(name, layout), *KILLED, status="failed", folder=folder)
    record = train(f"train.resume={folder}", folder=folder)
    assert record.resumed_from.endswith("10") and not [w for w in record.warnings if "Changed" in w]
    assert_same(record, folder, *BY_NAME[name]())


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_a_recipe_resumes_in_another_layout(train, tmp_path, name):
    folder = tmp_path / "run"
    first, then = ("fsdp", "zero1") if name in ("one_cycle", "gan") else ("zero1", "fsdp")
    train(*words_for(name, f"parallel={first}"), *KILLED, status="failed", folder=folder)
    record = train(f"train.resume={folder}", f"parallel={then}", folder=folder)
    assert_same(record, folder, *BY_NAME[name]())


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["parallel=tp", "parallel=pp"])
@pytest.mark.parametrize("name", ["adadelta", "one_cycle", "muon"])
def test_a_recipe_runs_on_a_split_model(train, tmp_path, name, layout):
    record = train(*words_for(name, layout), "model._target_=zoo.Splittable")
    assert_same(record, tmp_path / "run-1", *BY_NAME[name]())


@pytest.mark.slow
def test_deepspeed_takes_groups_and_a_scheduler(train, tmp_path):
    pytest.importorskip("deepspeed")
    words = *words_for("one_cycle"), "train.ema=null"
    alone, spread = train(*words), train(*words, "parallel=deepspeed")
    assert_same(
        spread, tmp_path / "run-2", alone.losses, load_file(tmp_path / "run-1/model.safetensors")
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["one_cycle", "own_step", "gan"])
def test_the_parity_check_holds_a_recipe_to_one_process(sweep, name):
    summary = sweep(*words_for(name), "parallel=ddp,fsdp", "sweep.repeats=1")
    assert [row.parity for row in summary.rows] == ["equivalent"] * 2


@pytest.mark.slow
def test_a_tuning_keeps_the_recipe_but_not_its_length(runner, tmp_path):
    words = *words_for("one_cycle"), "train.epochs=10000", "compile=none", "tune.budget_s=40"
    runner.tune(*words, folder=tmp_path / "tuning")
    first = json.loads((tmp_path / "tuning/trials/1/result.json").read_text())
    assert first["status"] == "ok" and len(first["losses"]) < 10000
    assert first["config"]["train"]["ema"] == 0.9


def test_a_steps_further_terms_are_those_of_the_whole_batch(train):
    words = *PLAIN, "train.step=zoo_recipes.step", "optimizer.lr=0"
    record = train(*words, "parallel=ddp", "train.grad_accum=2")
    torch.manual_seed(0)
    model = zoo.Net()
    wanted = [F.cross_entropy(model(x), y).item() for x, y in batches()]
    assert record.terms == {"fit": approx(wanted, abs=1e-5)}


@pytest.mark.parametrize(
    "step", [zoo_recipes.weighted_step, zoo_recipes.masked_figures, zoo_recipes.looped_figures]
)
@pytest.mark.parametrize(
    "layout", some(["parallel=ddp train.grad_accum=2", "", "parallel=fsdp"], 3)
)
def test_so_are_those_with_class_weights_or_a_mask(train, layout, step):
    words = *PLAIN, "optimizer.lr=0", "train.eval_every=epoch", *layout.split()
    record = train(*words, f"train.step=zoo_recipes.{step.__name__}")
    torch.manual_seed(0)
    model = zoo.Net().requires_grad_(False)
    steps = [step(model, batch) for batch in batches()]
    whole = step(model, zoo_recipes.points()[1].tensors)
    names = whole.keys() - {"loss"}
    assert record.terms == {n: approx([float(each[n]) for each in steps], abs=1e-5) for n in names}
    assert record.evaluations[-1]["metrics"] == approx(
        {n: float(whole[n]) for n in names}, abs=1e-5
    )


@pytest.mark.parametrize("kept", [0, 1, 2])
def test_a_clamped_count_is_the_true_one_where_nothing_is_hit(kept):
    mask, missed = torch.arange(2) < kept, torch.zeros(2, dtype=torch.bool)
    with Reductions() as seen:
        shares = [missed.sum() / mask.sum().clamp(min=1) for _ in range(2)]
    assert [each.count for share in shares for each in seen.means_in(share).values()] == [kept] * 2


def test_muon_in_bf16_is_torchs_own(train, tmp_path):
    record = train(*words_for("muon"), "optimizer.ns_precision=bf16")
    assert_same(record, tmp_path / "run-1", *zoo_recipes.muon(torch.optim.Muon))


def test_a_random_transform_gives_the_same_batches_on_any_layout_and_new_ones_each_step(train):
    words = *PLAIN, "train.batch_transform=zoo_recipes.random_mixup", "optimizer.lr=0"
    alone, spread = train(*words), train(*words, "parallel=ddp", "train.grad_accum=2")
    assert spread.losses == approx(alone.losses, abs=1e-5)
    assert len({round(loss, 5) for loss in alone.losses}) == STEPS
    assert alone.facts["loss"] == "cross-entropy"


def test_a_loss_a_collate_function_and_a_sampler_take_arguments(train):
    record = train(
        *PLAIN,
        "optimizer.lr=0",
        "train.loss={_target_:torch.nn.CrossEntropyLoss,label_smoothing:0.2}",
        "dataloader.collate_fn={_target_:zoo_recipes.scaled_collate,factor:3}",
        "dataloader.sampler={_target_:zoo_recipes.Shuffler,seed:5}",
        "dataloader.num_workers=1",
    )
    data = zoo_recipes.points()[0]
    torch.manual_seed(0)
    model, loader = (
        zoo.Net(),
        torch.utils.data.DataLoader(data, 16, sampler=zoo_recipes.Shuffler(data, 5)),
    )
    losses = [
        F.cross_entropy(model(3 * x), y, label_smoothing=0.2).item()
        for _ in range(4)
        for x, y in loader
    ]
    assert record.losses == approx(losses, abs=1e-5)


def test_an_epoch_is_one_pass_of_the_sampler(train):
    record = train(*PLAIN, "dataloader.sampler=zoo_recipes.backwards", "train.batch_size=20")
    assert len(record.losses) == 4 * 3  # of 20, 20 and 8 samples


def test_the_built_in_schedule_keeps_each_groups_peak(train, tmp_path):
    def make(model):
        head = {"params": model.head.parameters(), "lr": 0.03}
        optimizer = torch.optim.AdamW([head, {"params": model.blocks.parameters()}])
        scheduler = lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
        return [optimizer], lambda done: scheduler.step()

    record = train(*PLAIN, "optimizer.groups=[{match:head.*,lr:0.03}]", "optimizer.schedule=cosine")
    assert_same(record, tmp_path / "run-1", *plain_loop(make))


def test_nested_schedulers_are_each_given_the_optimizer(train, tmp_path):
    def make(model):
        optimizer = torch.optim.AdamW(model.parameters())
        parts = [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.9)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [5])
        return [optimizer], lambda done: scheduler.step()

    lr = "_target_:torch.optim.lr_scheduler"
    record = train(
        *PLAIN,
        "scheduler._target_=torch.optim.lr_scheduler.SequentialLR",
        f"+scheduler.schedulers=[{{{lr}.LinearLR}},{{{lr}.ExponentialLR,gamma:0.9}}]",
        "+scheduler.milestones=[5]",
    )
    assert_same(record, tmp_path / "run-1", *plain_loop(make))


def test_a_plateau_scheduler_goes_by_the_validation_loss_also_after_a_resume(train, tmp_path):
    x, y = zoo_recipes.points()[1].tensors
    optimizers = []

    def make(model):
        optimizers.append(torch.optim.AdamW(model.parameters(), 0.01))
        plateau = lr_scheduler.ReduceLROnPlateau(*optimizers, factor=0.5, patience=1, threshold=0.4)
        return (
            optimizers,
            lambda done: done % 3 or plateau.step(F.cross_entropy(model(x), y).item()),
        )

    words = *PLAIN, "optimizer.lr=0.01", "train.eval_every=3", "+scheduler.factor=0.5"
    words += (
        "scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau",
        "+scheduler.patience=1",
    )
    train(*words, "+scheduler.threshold=0.4", *KILLED, status="failed", folder=tmp_path / "run")
    record = train(f"train.resume={tmp_path / 'run'}", folder=tmp_path / "run")
    assert_same(record, tmp_path / "run", *plain_loop(make))
    assert optimizers[0].param_groups[0]["lr"] < 0.005


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["NAdam", "ASGD", "Adagrad", "Rprop", "Adafactor", "RMSprop"])
def test_any_optimizers_state_is_resumed(train, tmp_path, kind):
    words = *PLAIN, "optimizer=custom", f"optimizer._target_=torch.optim.{kind}"
    train(*words, "train.epochs=2", "train.checkpoint_every=100", folder=tmp_path / "run")
    record = train(f"train.resume={tmp_path / 'run'}", "train.epochs=4", folder=tmp_path / "run")
    by_hand = plain_loop(
        lambda m: ([getattr(torch.optim, kind)(m.parameters())], lambda done: None)
    )
    assert_same(record, tmp_path / "run", *by_hand)


def test_the_average_has_batch_norms_statistics_and_is_what_is_evaluated(train, tmp_path):
    record = train(*PLAIN, "+model.norm=true", "train.ema=0.8", "train.eval_every=5")
    torch.manual_seed(0)
    model = zoo.Net(norm=True)
    blend = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=blend, use_buffers=True)
    average.update_parameters(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for x, y in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        average.update_parameters(model)
    x, y = zoo_recipes.points()[1].tensors
    assert record.metrics.val_loss == approx(F.cross_entropy(average.eval()(x), y).item(), abs=1e-4)
    exported = load_file(tmp_path / "run-1/model.safetensors")
    torch.testing.assert_close(
        exported["norm.running_var"], average.module.norm.running_var, atol=1e-4, rtol=0
    )


CUSTOM = "optimizer=custom optimizer._target_=torch.optim"
SCHEDULER = "scheduler._target_=torch.optim.lr_scheduler"


@pytest.mark.parametrize(
    ("words", "message"),
    some(
        [
            ("optimizer.groups=[{match:haed.*}]", r"haed\.\* matches no .* Did you mean head\.\*"),
            ("optimizer.groups=[{match:head.*},{match:*.bias}]", r"head\.bias is in two"),
            ("optimizer.groups=[{match:head.*,lrr:1}]", "no option lrr. Did you mean lr"),
            ("optimizer.groups=[{lr:1}]", "needs `match`"),
            (
                "train.turns=[{match:head.*,step:zoo_recipes.step}]",
                "No pattern of train.turns matches",
            ),
            ("optimizer=custom", "needs a class"),
            (f"{CUSTOM}.Adadelta +optimizer.roh=0.9", "no option roh"),
            (f"{CUSTOM}.Adadelta +optimizer.rho=2", "refuses its arguments"),
            (f"{CUSTOM}.LBFGS", "needs a closure"),
            (f"{SCHEDULER}.StepLR", r"Add \+scheduler.step_size"),
            (
                f"{SCHEDULER}.OneCycleLR +scheduler.max_lr=1 +scheduler.total_steps=5",
                "ends after 5",
            ),
            (f"{SCHEDULER}.ReduceLROnPlateau", "nothing evaluates"),
            (f"{SCHEDULER}.StepLR optimizer.warmup_steps=3", "takes the place of the built-in"),
            ("+scheduler.gamma=0.5", "an argument of no scheduler"),
            ("train.step=200", "Did you mean train.steps=200"),
            ("train.step=zoo_recipes.step train.loss=mse", "each say what the loss is"),
            ("train.step=zoo_recipes.random_mixup", r"called as step\(model, batch\)"),
            ("train.step=zoo_recipes.step parallel=pp", "needs the whole module"),
            ("+train.loss.gamma=2", "names no code"),
            ("optimizer=muon parallel=deepspeed", "takes no optimizer=muon"),
            ("optimizer=muon +model.layers=0", "Muon would train nothing"),
            ("dataloader.sampler=zoo_recipes.by_rank parallel=ddp", "each rank another order"),
        ]
    ),
)
def test_a_recipe_that_cannot_be_meant_is_refused_before_training(train, words, message):
    with pytest.raises(UsageError, match=message):
        train(*PLAIN, *words.split())


def test_samplers_that_part_in_a_later_epoch_end_the_run(train):
    words = "dataloader.sampler=zoo_recipes.PartsLater", "parallel=ddp", "train.epochs=3"
    with pytest.raises(UsageError, match="In epoch 2 the sampler gives each rank another order"):
        train(*PLAIN, *words)
