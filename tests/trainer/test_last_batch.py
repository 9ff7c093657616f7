"""An epoch that the batch size does not divide ends as a DataLoader's does."""

import itertools
from dataclasses import replace

import pytest
import torch
import zoo
import zoo_losses
import zoo_recipes
import zoo_streams
import zoo_traits
from hypothesis import given
from hypothesis import strategies as st
from pictures import class_folders
from pytest import approx
from support import cases, own, some
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader
from trait_runs import exported
from zoo_recipes import KILLED, NET

from trainspeed import UsageError
from trainspeed.data.loaders.batch_layout import BatchLayout
from trainspeed.data.loaders.remote import dealt_to
from trainspeed.trainer.epochs import Epochs

SGD = "optimizer=sgd optimizer.lr=0.1 optimizer.momentum=0.9 optimizer.weight_decay=0"
HALVED = "scheduler._target_=torch.optim.lr_scheduler.StepLR +scheduler.step_size=1"
HALVED += " +scheduler.gamma=0.5 scheduler.interval=epoch"
RUN = f"{SGD} {HALVED} dataloader.shuffle=false train.epochs=4 train.batch_size=8".split()
TWICE = "parallel=ddp train.grad_accum=2"
SINGLY = "parallel=ddp train.grad_accum=4"
small = st.integers(1, 5)


def plain_loop(model, data, loss, **loader):
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), []
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(4):
        for x, y in DataLoader(data, 8, **loader):
            optimizer.zero_grad()
            (value := loss(model, x, y)).backward()
            optimizer.step()
            losses.append(value.item())
        scheduler.step()
    return losses, model.state_dict()


def on_points(count, loss=lambda model, x, y: F.cross_entropy(model(x), y), **loader):
    data = zoo.points(count)[0]
    torch.manual_seed(0)
    return plain_loop(zoo.Net(), data, loss, **loader)


def points(count, *more):
    return [*NET.split(), f"+data.count={count}", *RUN, *" ".join(more).split()]


def sequences(count, loss, layout, traits="[]"):
    words = own("Net", "first_sequences", "zoo_traits", data__count=count, model__traits=traits)
    return [*words, f"train.loss=zoo_losses.{loss}", *RUN, *layout.split()]


def assert_same(record, folder, losses, weights):
    assert record.losses == approx(losses, abs=1e-4, rel=1e-4)
    torch.testing.assert_close(exported(folder), weights, atol=1e-4, rtol=1e-4)


@given(st.integers(0, 40), st.tuples(small, small, small), small, st.booleans(), st.integers(0, 30))
def test_the_ranks_together_have_a_batch_samplers_batches(more, split, loaders, drop_last, start):
    ranks, micro_batches, micro_batch_size = split
    batch = ranks * micro_batches * micro_batch_size
    size = batch + more
    epoch = list(BatchSampler(range(size), batch, drop_last))
    fresh = Epochs(size, batch, "dropped" if drop_last else "short")
    resumed = replace(fresh, start=start, taken=fresh.position(start))
    for epochs, step in itertools.product((fresh, resumed), range(max(0, start - 2), start + 8)):
        number, index = divmod(step, len(epoch))
        assert (epochs.after(step), epochs.steps_for(number, "")) == (number, step - index)
        dealt = []
        for rank in range(ranks):
            layout = BatchLayout(rank, ranks, micro_batches, micro_batch_size, epochs)
            parts = layout.parts(step)
            assert dealt_to(step % loaders, loaders, layout).parts(step // loaders) == parts
            assert max(map(len, parts)) <= micro_batch_size
            assert layout.passes(step) - len(parts) in (0, 1)
            if layout.by_rank(step)[rank]:
                dealt += [at - number * size for part in parts for at in part]
        assert dealt == epoch[index]


@pytest.mark.parametrize(
    ("count", "layout"),
    cases(
        [
            *itertools.product(
                (21, 17, 19), ("", TWICE, SINGLY, "parallel=fsdp train.grad_accum=4")
            ),
            *[(21, f"parallel={name}") for name in ("zero1", "tp model._target_=zoo.Splittable")],
            (21, "dataloader.num_workers=1 dataloader.persistent_workers=false"),
            (21, "dataloader=fast"),
            (17, f"{TWICE} dataloader=remote dataloader.remote_ranks=2"),
        ],
        lambda count, layout: (count, layout) in ((21, ""), (17, TWICE), (19, SINGLY)),
    ),
)
def test_it_gives_the_plain_loops_numbers(train, tmp_path, count, layout):
    record = train(*points(count, layout), "measure.warmup=3")
    assert_same(record, tmp_path / "run-1", *on_points(count))
    assert record.metrics.samples_per_s * record.metrics.window_s == approx(3 * count)
    assert record.metrics.flops_per_sample


@pytest.mark.slow
def test_compiling_for_it_is_not_timed(train, tmp_path):
    record = train(*points(21, "compile=inductor measure.warmup=1"))
    assert_same(record, tmp_path / "run-1", *on_points(21))
    assert not [each for each in record.warnings if "Recompiled" in each]
    metrics = record.metrics
    assert metrics.timed_steps == 12 - 1 - 1
    assert metrics.samples_per_s * metrics.window_s == approx(4 * 21 - 8 - 5)


@pytest.mark.parametrize(
    ("loss", "count", "layout"),
    cases(
        [
            (loss, *split)
            for loss in zoo_losses.SPLITTABLE[:-1]
            for split in ((23, TWICE), (19, SINGLY), (17, "parallel=ddp"))
        ],
        lambda loss, count, layout: (loss, count) in (("two_counts", 19), ("per_sequence", 23)),
    ),
)
def test_so_it_does_with_any_loss(train, tmp_path, loss, count, layout):
    record, named = train(*sequences(count, loss, layout)), zoo_losses.named(loss)
    data = zoo_traits.first_sequences(count)[0]
    wanted = plain_loop(zoo_traits.Net().train(), data, lambda net, x, y: named(net(x), y))
    assert_same(record, tmp_path / "run-1", *wanted)


@pytest.mark.parametrize(("count", "layout"), some([(19, SINGLY), (21, TWICE), (17, TWICE)], 3))
def test_a_batch_transform_sees_it_whole(train, tmp_path, count, layout):
    def mixed(model, x, y):
        x, y = zoo_recipes.mixup(x, y)
        return F.cross_entropy(model(x), y)

    record = train(*points(count, layout, "train.batch_transform=zoo_recipes.mixup"))
    assert_same(record, tmp_path / "run-1", *on_points(count, mixed))


@pytest.mark.slow
def test_synchronised_batch_norm_takes_uneven_ranks(train):
    alone, spread = (
        train(*sequences(21, "void", layout, "[batch_norm]")) for layout in ("", "parallel=ddp")
    )
    assert spread.losses == approx(alone.losses, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["fast", "cached", "remote"])
def test_the_image_loaders_deal_it_out_alike(train, loader):
    words = "model=custom model._target_=zoo_images.SmallCnn data=images data.size=16"
    words += f" data.path={class_folders('images', each=11)}"
    words = [*words.split(), "data.val_fraction=0", "dataloader.cache_dir=cache", *RUN]
    alone = train(*words, f"dataloader={loader.replace('remote', 'fast')}")
    spread = train(*words, *SINGLY.split(), f"dataloader={loader}")
    assert len(alone.losses) == 4 * 3 and spread.losses == approx(alone.losses, abs=1e-3)


@pytest.mark.parametrize("layout", some(["", "parallel=pp model._target_=zoo.Splittable"]))
def test_drop_last_leaves_it_out(train, tmp_path, layout):
    record = train(*points(21, layout, "dataloader.drop_last=true"))
    assert_same(record, tmp_path / "run-1", *on_points(21, drop_last=True))


@pytest.mark.parametrize(("count", "layout"), some([(83, SINGLY), (83, ""), (21, TWICE)], 3))
def test_a_run_resumes_before_it_or_after_it(train, tmp_path, count, layout):
    """The checkpoint is of step 10, and with 83 samples the next is the short one."""
    folder = tmp_path / "run"
    train(*points(count, layout), *KILLED, status="failed", folder=folder)
    assert_same(train(f"train.resume={folder}", folder=folder), folder, *on_points(count))


def test_another_batch_size_goes_on_with_the_epochs_that_are_left(train, tmp_path):
    folder = tmp_path / "run"
    train(*points(21, "train.epochs=3 train.checkpoint_every=100"), folder=folder)
    more = "train.epochs=4", "train.batch_size=2", "dataloader.drop_last=true"
    record = train(f"train.resume={folder}", *more, folder=folder)
    assert len(record.losses) == 3 * 3 + 10
    schedule = Epochs(21, 2, "dropped", start=9, taken=63)
    assert [schedule.after(step) for step in (0, 3, 6, 9, 18, 19)] == [0, 1, 2, 3, 3, 4]


@pytest.mark.parametrize(
    ("words", "message"),
    some(
        [
            (points(21, "parallel=pp model._target_=zoo.Splittable"), "5 of 8 .* whole batches"),
            (points(21, "parallel=local_sgd"), "dataloader.drop_last=true"),
            (points(6), "Use train.batch_size=6"),
            (sequences(19, "void", SINGLY, "[batch_norm]"), "equally many on each of the 2 ranks"),
            (sequences(21, "void", "parallel=ddp", "[running_mean]"), "equally many"),
        ]
    ),
)
def test_what_cannot_take_it_is_refused(train, words, message):
    with pytest.raises(UsageError, match=message):
        train(*words)


@pytest.mark.parametrize(
    "words",
    [
        zoo_streams.words("Counted", "train.epochs=2", count=21),
        zoo_streams.words("Counted", *HALVED.split(), count=21),
        zoo_streams.words("CountedModule", count=21, drop_last=False),
        zoo_streams.words("CountedModule", count=21, drop_last=True),
    ],
)
def test_a_streams_epoch_is_never_filled_from_the_next(train, words):
    with pytest.raises(UsageError, match="8 does not divide its epoch of 21 samples"):
        train(*(w for w in words if "train.epochs=2" not in words or w != "train.steps=6"))


def test_a_stream_that_the_batch_divides_has_a_dataloaders_epochs(train):
    words = own("Net", "CountedModule", "zoo_streams", data__count=24, data__drop_last=False)
    record = train(*words, *(word for word in RUN if "shuffle" not in word))
    torch.manual_seed(0)
    data, model = zoo_streams.Counted(24), zoo_streams.Net()
    losses, _ = plain_loop(model, data, lambda model, x, y: F.cross_entropy(model(x), y))
    assert record.losses == approx(losses, abs=1e-6)
