"""The user's metrics, and what a run does with them: best weights, patience, a target."""

import json

import pytest
import torch
import zoo
import zoo_recipes
from pytest import approx
from safetensors.torch import load_file
from support import cases, some
from torch.nn import functional as F
from zoo_recipes import IN_ORDER, KILLED, NET

from trainspeed import UsageError

PLAIN = [*NET.split(), *IN_ORDER]
OVERFITS = [*PLAIN, "optimizer.lr=0.05", "train.epochs=12", "train.eval_every=3"]


def scores_of(file):
    model = zoo.Net()
    model.load_state_dict(load_file(file))
    x, y = zoo_recipes.points()[1].tensors
    return model(x).detach(), y


@pytest.mark.parametrize(
    ("layout", "own"),
    cases(
        [("ddp", True), ("single", False), ("fsdp", True), ("tp", False), ("pp", False)],
        lambda layout, own: layout == "ddp",
    ),
)
def test_metrics_are_of_the_whole_validation_set_on_any_ranks(train, tmp_path, layout, own):
    metrics = pytest.importorskip("torchmetrics.functional.classification")
    record = train(
        *["train.eval_step=zoo_recipes.eval_step"] * own,
        *(*PLAIN, f"parallel={layout}", "model._target_=zoo.Splittable", "train.eval_every=epoch"),
        "+metrics.median=zoo_recipes.median_score",
        "+metrics.f1={_target_:torchmetrics.F1Score,task:multiclass,num_classes:4,average:macro}",
    )
    scores, y = scores_of(tmp_path / "run-1/model.safetensors")
    wanted = {
        "median": zoo_recipes.median_score(scores, y),
        "f1": metrics.multiclass_f1_score(scores, y, 4),
    }
    wanted |= {"margin": scores.max(1).values.mean()} if own else {}
    assert [each["step"] for each in record.evaluations] == [6, 12, 18, 24]
    assert record.evaluations[-1]["metrics"] == approx(
        {k: float(v) for k, v in wanted.items()}, abs=1e-5
    )
    assert record.metrics.val_loss == approx(F.cross_entropy(scores, y).item(), abs=1e-5)


@pytest.mark.parametrize(
    "layout", cases(["parallel=single", "parallel=fsdp"], lambda x: "single" in x)
)
def test_the_best_weights_are_kept_and_patience_ends_the_run(train, tmp_path, layout):
    whole = train(*OVERFITS, layout)
    losses = [each["loss"] for each in whole.evaluations]
    last = next(n for n in range(len(losses)) if n - losses.index(min(losses[: n + 1])) == 4)
    record = train(*OVERFITS, layout, "train.best=val_loss", "train.patience=4")
    assert record.losses == whole.losses[: 3 * (last + 1)] and len(record.losses) < len(
        whole.losses
    )
    best = json.loads((tmp_path / "run-2/best/best.json").read_text())
    assert best["step"] == record.statistics["best_step"] == 3 * (last - 3)
    for file, loss in (("best/model", losses[last - 4]), ("model", losses[last])):
        scores = scores_of(tmp_path / f"run-2/{file}.safetensors")
        assert F.cross_entropy(*scores).item() == approx(loss, abs=1e-5)


def test_a_resumed_run_remembers_its_best_its_patience_and_its_seconds(train, tmp_path):
    words = *OVERFITS, "train.best=accuracy", "train.patience=6"
    whole, cut = train(*words), tmp_path / "cut"
    train(*words, *KILLED, status="failed", folder=cut)
    record = train(f"train.resume={cut}", "~callbacks.kill", folder=tmp_path / "on")
    assert (record.losses, record.statistics) == (whole.losses, whole.statistics)
    assert record.statistics["best_value"] == max(each["accuracy"] for each in whole.evaluations)
    files = (tmp_path / name / "best/model.safetensors" for name in ("run-1", "on"))
    torch.testing.assert_close(*map(load_file, files), atol=0, rtol=0)
    seconds = record.evaluation_seconds
    assert seconds == sorted(set(seconds)) and seconds[0] > 0


@pytest.mark.parametrize(("key", "sign"), some([("loss", -1), ("accuracy", 1)]))
def test_a_run_ends_at_its_target_and_a_resume_takes_no_further_step(train, tmp_path, key, sign):
    whole = train(*PLAIN, "optimizer.lr=0.01", "train.eval_every=2")
    target = whole.evaluations[3][key]
    first = next(each["step"] for each in whole.evaluations if sign * each[key] >= sign * target)
    words = "optimizer.lr=0.01", "train.eval_every=2", f"train.target_{key}={target}"
    record = train(*PLAIN, *words, "train.checkpoint_every=100")
    assert record.losses == whole.losses[:first] and record.weights_step == first
    assert train(f"train.resume={tmp_path / 'run-2'}").losses == record.losses


def test_a_callback_sees_the_optimizer_and_the_evaluation_and_is_resumed(train, tmp_path):
    words = *PLAIN, "train.eval_every=4", "+callbacks.own._target_=zoo_recipes.HalveOnEvaluation"
    words += ("+callbacks.own.stop_after=5",)
    record = train(*words)

    def make(model):
        optimizer = torch.optim.AdamW(model.parameters())
        halving = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
        return [optimizer], lambda done: halving.step()

    assert record.losses == approx(zoo_recipes.plain_loop(make)[0][:20], abs=1e-5)
    assert record.logged[-1] == {"seen": 5, "epoch": 3, "val": record.metrics.val_loss, "step": 20}
    train(*words, *KILLED, status="failed", folder=tmp_path / "cut")
    assert (
        train(f"train.resume={tmp_path / 'cut'}", folder=tmp_path / "cut").losses == record.losses
    )


@pytest.mark.parametrize(
    ("words", "message"),
    some(
        [
            ("train.target_loss=1", "nothing evaluates"),
            ("train.patience=2", "nothing evaluates"),
            ("+metrics.m=zoo_recipes.median_score", "nothing evaluates"),
            ("train.target_accuracy=90 train.eval_every=5", "from 0 to 1"),
            ("train.eval_every=5 train.best=f1", "no evaluation gives. There are: loss, accuracy"),
            (
                "train.eval_every=5 train.best=fit train.step=zoo_recipes.step",
                "best_mode=max or min",
            ),
            (
                "train.eval_every=5 train.target_accuracy=0.5 train.step=zoo_recipes.step",
                "no accuracy",
            ),
            (
                "train.eval_every=5 +metrics.m=zoo_recipes.median_score "
                "train.step=zoo_recipes.step",
                "`preds` and `target`",
            ),
        ]
    ),
)
def test_a_figure_that_nothing_gives_is_refused_before_training(train, words, message):
    with pytest.raises(UsageError, match=message):
        train(*PLAIN, *words.split())
