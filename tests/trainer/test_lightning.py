"""A LightningModule gives the numbers of Lightning's own Trainer."""

from functools import partial

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from support import cases, own
from zoo_recipes import KILLED

from trainspeed import UsageError

pytestmark = pytest.mark.filterwarnings("ignore")
FIT = "train.batch_size=16", "train.epochs=4"


@pytest.fixture
def modules():
    pytest.importorskip("lightning")
    return pytest.importorskip("zoo_lightning")


@pytest.fixture
def fit(train, tmp_path):
    def run(model, layout, *more, **arguments):
        words = [*own(model, "Points", "zoo_lightning", **arguments), *FIT, *more]
        folder, (layout, killed, _) = tmp_path / "run", layout.partition("killed")
        if killed:
            train(*words, *layout.split(), *KILLED, status="failed", folder=folder)
            words, layout = [f"train.resume={folder}"], ""
        return train(*words, *layout.split(), folder=folder), load_file(
            folder / "model.safetensors"
        )

    return run


@pytest.mark.parametrize(
    ("schedule", "layout"),
    cases(
        [
            *[(schedule, "") for schedule in ("epoch", "step", "plateau", "every_fourth")],
            *[("epoch", f"parallel={name} train.grad_accum=2") for name in ("ddp", "fsdp")],
            *[("step", "parallel=zero1 killed"), ("plateau", "parallel=ddp killed")],
        ],
        lambda schedule, layout: (schedule, layout) == ("epoch", ""),
    ),
)
def test_a_module_and_a_datamodule_train_as_under_lightning(modules, fit, schedule, layout):
    data = {"count": 100, "drop_last": True, "factor": 2}
    losses, evaluations, weights = modules.by_lightning(
        partial(modules.Classifier, schedule), modules.Points(**data)
    )
    keys = {f"data__{key}": value for key, value in data.items()}
    record, exported = fit(
        "Classifier", layout, "train.eval_every=epoch", model__schedule=schedule, **keys
    )
    assert record.losses == approx(losses, abs=1e-4)
    torch.testing.assert_close(exported, weights, atol=1e-4, rtol=0)
    for ours, theirs in zip(record.evaluations, evaluations, strict=True):
        del theirs["smoothing"]
        assert ours["metrics"] == approx(theirs, abs=1e-4)
        assert (ours["loss"], ours["samples"]) == approx((theirs["val_loss"], 23), abs=1e-4)


@pytest.mark.parametrize(
    ("model", "count", "layout"),
    cases(
        [
            *[("Classifier", 101, each) for each in ("", "parallel=ddp train.grad_accum=2 killed")],
            *[("Gan", 101, ""), ("Gan", 102, "parallel=ddp")],
        ],
        lambda model, count, layout: (model, layout) == ("Classifier", ""),
    ),
)
def test_an_epoch_ends_with_its_short_batch(modules, fit, model, count, layout):
    losses, _, weights = modules.by_lightning(getattr(modules, model), modules.Points(count))
    record, exported = fit(model, layout, data__count=count)
    assert len(losses) == 4 * 7 and record.losses == approx(losses, abs=1e-4)
    torch.testing.assert_close(exported, weights, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "killed"])
def test_a_plateau_goes_by_the_newest_evaluation_at_each_epochs_end(modules, fit, layout):
    by_steps = {"val_check_interval": 4, "check_val_every_n_epoch": None}
    losses, _, weights = modules.by_lightning(
        partial(modules.Classifier, "plateau"), modules.Points(96), **by_steps
    )
    keys = {"model__schedule": "plateau", "data__count": 96}
    record, exported = fit("Classifier", layout, "train.eval_every=4", **keys)
    assert record.losses == approx(losses, abs=1e-4)
    torch.testing.assert_close(exported, weights, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "killed", "parallel=ddp", "parallel=zero1 killed"])
def test_so_does_a_gan_with_manual_optimization(modules, fit, layout):
    losses, _, weights = modules.by_lightning(modules.Gan, modules.Points())
    record, exported = fit("Gan", layout)
    assert record.losses == approx(losses, abs=1e-4)
    torch.testing.assert_close(exported, weights, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Classifier", "Gan"])
def test_the_parity_check_takes_a_module(modules, sweep, model):
    words = *own(model, "Points", "zoo_lightning"), *FIT, "sweep.repeats=1"
    rows = sweep(*words, "parallel=ddp", "precision=fp32,amp_bf16").rows
    assert sorted(row.parity for row in rows) == ["equivalent", "reduced_precision"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "words", "message"),
    [
        ("HeadOnly", FIT, "gives no optimizer for net.blocks"),
        ("OwnUpdate", FIT, r"has optimizer_step\(\)"),
        ("Classifier", (*FIT, "optimizer.lr=0.1"), "Leave out the optimizer and scheduler keys"),
        ("Classifier", (*FIT, "+model.schedule=plateau"), "Add train.eval_every"),
        ("Classifier", ("train.batch_size=${default:8}",), "Add train.batch_size=16"),
        ("Gan", (*FIT, "train.grad_accum=2"), "takes a batch whole"),
        ("Gan", (*FIT, "parallel=fsdp"), "needs whole weights"),
    ],
)
def test_what_would_not_be_used_as_it_is_is_refused(modules, train, model, words, message):
    with pytest.raises(UsageError, match=message):
        train(*own(model, "Points", "zoo_lightning"), *words)


@pytest.mark.usefixtures("modules")
def test_a_logged_mean_over_a_mask_is_the_whole_batchs(train):
    words = *own("Masked", "Points", "zoo_lightning"), *FIT
    alone, spread = train(*words), train(*words, "parallel=ddp", "train.grad_accum=2")
    assert len(alone.terms) == 5
    assert spread.terms == {name: approx(each, abs=1e-4) for name, each in alone.terms.items()}
