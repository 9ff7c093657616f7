"""A model with any habits, any loss and any layout trains as in a plain loop, or is refused."""

import itertools
import random

import pytest
import torch
import zoo_traits
from pytest import approx
from support import cases, some
from torch.distributed.fsdp import FSDPModule
from trait_runs import ACCUMULATE, RECOMPUTE, command_for, exported
from zoo_losses import SPLITTABLE, UNSEEN_AT_FIRST, UNSPLITTABLE
from zoo_traits import TRAITS

from trainspeed import UsageError


@pytest.fixture
def check(train, tmp_path):
    def run(traits, loss, layout, inside=False):
        record = train(*command_for(traits, loss, layout, inside), folder=tmp_path / "run")
        ranks = 2 if "parallel=" in layout else 1
        losses, val_loss, state = zoo_traits.plain_loop(
            traits, loss, ranks, 1 + (ACCUMULATE in layout)
        )
        assert record.losses == approx(losses, abs=1e-4, rel=1e-4)
        assert record.metrics.val_loss == approx(val_loss, abs=1e-4, rel=1e-4)
        torch.testing.assert_close(exported(tmp_path / "run"), state, atol=1e-4, rtol=1e-4)
        return record

    return run


@pytest.mark.parametrize("loss", some(SPLITTABLE))
def test_a_split_batch_has_the_whole_batchs_loss_and_gradient(check, loss):
    check([], loss, f"parallel=ddp {ACCUMULATE}")


@pytest.mark.parametrize("layout", some([ACCUMULATE, f"parallel=ddp {ACCUMULATE}"]))
@pytest.mark.parametrize("loss", [*UNSEEN_AT_FIRST, "LearnedStack"])
def test_the_first_batch_need_not_show_what_a_term_is_divided_by(check, loss, layout):
    check([], loss, layout)


@pytest.mark.parametrize("loss", ["ClassWeights", "two_counts", "summed"])
@pytest.mark.parametrize(
    "layout",
    some(
        [
            "",
            "parallel=ddp",
            f"parallel=fsdp {ACCUMULATE}",
            "parallel=local_sgd parallel.local_steps=1",
        ]
    ),
)
def test_so_has_a_loss_inside_the_model(check, loss, layout):
    check([], loss, layout, inside=True)


@pytest.mark.parametrize("loss", UNSPLITTABLE)
@pytest.mark.parametrize("layout", some([ACCUMULATE, ""]), ids=["training", "validation"])
def test_a_loss_that_parts_do_not_give_is_refused(train, loss, layout):
    with pytest.raises(UsageError, match=r"train\.loss_per_micro_batch=true"):
        train(*command_for([], loss, layout))


def test_a_loss_per_micro_batch_can_be_asked_for(train):
    record = train(*command_for([], "root", ACCUMULATE), "train.loss_per_micro_batch=true")
    scores = zoo_traits.Net()(zoo_traits.sequences()[0].tensors[0][:8])
    halves = [half.square().mean().sqrt().item() for half in scores.chunk(2)]
    assert record.losses[0] == approx(sum(halves) / 2)


def test_an_unsplit_loss_may_be_anything(check, train):
    more = "train.eval_every=null"
    record = train(*command_for([], "contrastive", more))
    assert record.losses == approx(zoo_traits.plain_loop([], "contrastive")[0], abs=1e-5)


REFUSED = {
    ("slope", "parallel=fsdp"): "autograd.grad",
    ("first_batch", "parallel=fsdp"): "changes the weight centre",
    ("first_batch", "parallel=ddp"): "changes the weight centre",
}
OLD_FSDP = not hasattr(FSDPModule, "set_reduce_scatter_unused_params")  # torch 2.11
if OLD_FSDP:
    REFUSED["routed", "parallel=fsdp"] = "Upgrade torch"


WRAPPERS = RECOMPUTE, "parallel=ddp", "parallel=fsdp"


def in_turn(trait, layout):
    return list(TRAITS).index(trait) % len(WRAPPERS) == WRAPPERS.index(layout)


@pytest.mark.parametrize(("trait", "layout"), cases(itertools.product(TRAITS, WRAPPERS), in_turn))
def test_a_habit_trains_as_in_a_plain_loop(check, trait, layout):
    if words := REFUSED.get((trait, layout)):
        with pytest.raises(UsageError, match=words):
            check([trait], "void", layout)
    else:
        assert check([trait], "void", layout).metrics.flops_per_sample > 0


def test_a_sharded_blocks_counter_is_resumed(train):
    words = command_for(["counter"], SPLITTABLE[0], "parallel=fsdp")
    train(*words, "train.steps=2", "train.checkpoint_every=2", folder="run")
    resumed = train("train.resume=run", "train.steps=4")
    assert resumed.losses == approx(
        zoo_traits.plain_loop(["counter"], SPLITTABLE[0], 2)[0], abs=1e-4
    )


def draw(seed):
    chance = random.Random(seed)
    traits = sorted(chance.sample(TRAITS, chance.randint(1, 5)))
    # A plain loop fails on these pairs, or their state depends on which samples share a pass.
    stateful = {"counter", "history", "running_mean", "cache", "spectral", "batch_norm", "lazy"}
    for one, others in {"routed": stateful, "reentrant": stateful | {"slope"}}.items():
        traits = [trait for trait in traits if trait != one or others.isdisjoint(traits)]
    layout = [chance.choice(["", "parallel=ddp", "parallel=zero1", "parallel=fsdp"])]
    layout += [word for word in (ACCUMULATE, RECOMPUTE) if chance.random() < 0.4]
    loss = chance.choice(SPLITTABLE + UNSPLITTABLE[:1])
    return traits, loss, " ".join(layout), chance.random() < 0.3


def may_be_refused(traits, loss, layout):
    return (
        loss in UNSPLITTABLE
        or ("first_batch" in traits and ("parallel" in layout or ACCUMULATE in layout))
        or ("first_batch" in traits and loss == "by_length")  # it cannot be tried on pieces
        or ({"batch_norm", "unpacked"} <= set(traits) and "parallel" in layout)
        or ("slope" in traits and "fsdp" in layout)
        or (OLD_FSDP and {"routed", "unused"} & set(traits) and "fsdp" in layout)
        or ("complex" in traits and "zero1" in layout)
    )


@pytest.mark.parametrize("seed", cases(range(300), lambda seed: seed < 24 or 119 < seed < 123))
def test_any_drawn_model_loss_and_layout(check, seed):
    traits, loss, layout, inside = draw(seed)
    try:
        check(traits, loss, layout, inside)
    except UsageError:
        if not may_be_refused(traits, loss, layout):
            raise
