"""Streams, generators and collate functions of the user's give each layout the right samples."""

from pathlib import Path

import pytest
import torch
import zoo_streams
from pytest import approx
from safetensors.torch import load_file
from support import some
from torch.nn import functional as F
from zoo_streams import X, Y, seen, words

from trainspeed import UsageError
from trainspeed.config.schema import Config
from trainspeed.data.loaders.batch_layout import BatchLayout
from trainspeed.data.loaders.batching import TrainingReader
from trainspeed.data.loaders.collate import training_collate, validation_collate
from trainspeed.data.loaders.iterable import Batcher
from trainspeed.interfaces import Task
from trainspeed.trainer.epochs import Epochs

EVALUATED = "train.eval_every=6"


def plain_loop(collate=torch.utils.data.default_collate):
    """The losses, the validation loss and its accuracy."""
    torch.manual_seed(0)
    model, losses = zoo_streams.Net(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(6):
        x, y = collate([zoo_streams.point(n) for n in range(8 * step, 8 * step + 8)])
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    scores = model(X[240:]).detach()
    right = (scores.argmax(1) == Y[240:]).float().mean()
    return losses, F.cross_entropy(scores, Y[240:]).item(), right.item()


@pytest.mark.parametrize(
    ("by", "layout"),
    some(
        [
            ("rank", "parallel=pp"),
            ("group", "parallel=tp train.grad_accum=2"),
            ("rank", "parallel=tp parallel.replicate=2 parallel.tensor=2"),
            ("nothing", "parallel=pp"),
        ],
        3,
    ),
)
def test_ranks_of_one_model_pool_the_shards_of_a_stream(train, by, layout):
    record = train(*words("streams", *layout.split(), EVALUATED, by=by))
    losses, val_loss, _ = plain_loop()
    assert record.losses == approx(losses, abs=1e-5)
    assert (record.metrics.val_loss, record.metrics.val_samples) == (approx(val_loss), 61)


def test_an_error_in_one_shard_ends_all_ranks_of_the_model_with_its_cause(train):
    record = train(*words("streams", "parallel=pp", by="rank", make="damaged"), status="failed")
    assert "the shard is damaged" in record.error.splitlines()[0]
    assert record.losses == approx(plain_loop()[0][:4], abs=1e-5)


def test_a_streams_collate_function_draws_anew_for_each_batch_and_alike_in_each_process():
    def draws(seeds):
        batcher = Batcher(zoo_streams.DRAWING["collate"]().collate_fn, Task(), 1)
        return [batcher([0], seed, 0.0).micro_batches[0].item() for seed in seeds]

    assert len(set(draws(range(4)))) == 4
    assert draws([3]) == draws(range(4))[3:]


def test_a_batch_that_the_shards_cannot_fill_equally_is_refused(train):
    with pytest.raises(UsageError, match=r"train.batch_size a multiple of 2"):
        train(*words("streams", "parallel=tp", "train.batch_size=7", by="rank"))


def test_ranks_of_one_model_that_get_unlike_batches_are_refused(train):
    with pytest.raises(UsageError, match="need the same batch"):
        train(*words("mapped", "parallel=pp", make="by_chance"))


def test_ranks_of_one_model_take_their_batches_in_order(train):
    keys = "parallel=tp", "dataloader.num_workers=2", "dataloader.in_order=false"
    record = train(*words("points", *keys))
    assert record.effective["dataloader"]["in_order"] is True
    assert record.losses == approx(plain_loop()[0], abs=1e-5)


@pytest.mark.parametrize(
    ("by", "shuffle", "layout"),
    some(
        [
            ("nothing", "chance", "parallel=ddp"),
            ("nothing", "rank", "parallel=ddp"),
            ("nothing", "kept_unseeded", "parallel=ddp"),
            ("nothing", "chance", "parallel=pp"),
            ("nothing", "chance", "dataloader.num_workers=2"),
            ("rank", "chance", "parallel=ddp dataloader.num_workers=2"),
            ("rank", "kept", "parallel=ddp"),
            ("rank", "counted", "parallel=ddp"),
        ],
        3,
    ),
)
def test_a_shuffled_stream_is_evaluated_once(train, by, shuffle, layout):
    record = train(*words("streams", *layout.split(), EVALUATED, by=by, val_shuffle=shuffle))
    assert record.metrics.val_samples == 61
    assert record.metrics.val_loss == approx(plain_loop()[1], abs=1e-5)


@pytest.mark.parametrize(("limit", "count"), [(20, 20), (100, 61)])
def test_a_shuffled_stream_is_evaluated_up_to_the_limit(train, limit, count):
    keys = "parallel=ddp", EVALUATED, f"train.eval_samples={limit}"
    assert train(*words("streams", *keys, val_shuffle="chance")).metrics.val_samples == count


def test_a_validation_stream_whose_samples_never_recur_is_refused(train):
    with pytest.raises(UsageError, match="other samples in each pass"):
        train(*words("streams", "parallel=ddp", EVALUATED, make="by_chance"))


@pytest.mark.parametrize("holder", zoo_streams.DRAWING)
def test_a_generator_is_seeded_for_each_sample_wherever_it_is_held(holder):
    def draws(rank, ranks, steps, seed=0):
        """As by a fresh process."""
        source, batch_layout = (
            zoo_streams.DRAWING[holder](),
            BatchLayout(rank, ranks, 2 // ranks, 4, Epochs(None, 8)),
        )
        collate = training_collate(source, Config())
        reader = TrainingReader(source, collate, Task(), seed, batch_layout, False)
        return [draw for step in steps for draw in torch.cat(reader[step].micro_batches).tolist()]

    whole = draws(0, 1, range(3))
    assert len(set(whole)) == 24
    assert [
        draw for step in range(3) for rank in range(2) for draw in draws(rank, 2, [step])
    ] == whole
    assert not set(draws(0, 1, range(3), seed=1)) & set(whole)


@pytest.mark.parametrize("data", ["mapped", "streams"])
def test_a_generator_of_the_data_set_gives_any_ranks_and_workers_one_process_samples(train, data):
    train(*words(data, model="Witness", make="jitter"))
    wanted = seen()
    assert len({row[1] for row in wanted}) == 48
    for layout in "parallel=ddp dataloader.num_workers=2", "parallel=ddp dataloader=fast":
        train(*words(data, *layout.split(), model="Witness", make="jitter"))
        assert seen() == wanted


def test_shards_keep_one_shuffle_and_get_noise_of_their_own(train):
    keys = "parallel=ddp", "dataloader.num_workers=2", "train.batch_size=40"
    train(
        *words("streams", *keys, model="Witness", by="rank+worker", shuffle="kept", make="jitter")
    )
    rows = seen()
    assert sorted(row[0] for row in rows) == list(range(240))
    assert len({row[1] for row in rows}) == 240


MIXUP = "dataloader.collate_fn=zoo_streams.mixup"


@pytest.mark.parametrize(
    ("data", "more"),
    [
        ("points", [MIXUP, "dataloader.val_collate_fn=default"]),
        ("points", [MIXUP, "dataloader.val_collate_fn=default", "dataloader=remote"]),
        ("streams", [MIXUP, "dataloader.val_collate_fn=torch.utils.data.default_collate"]),
        ("mixed_points", []),
    ],
)
def test_mixup_trains_on_soft_labels_and_validates_on_classes(train, data, more):
    record = train(*words(data, *more, "train.loss=cross_entropy", EVALUATED))
    losses, val_loss, accuracy = plain_loop(zoo_streams.mixup)
    assert record.losses == approx(losses, abs=1e-5)
    assert record.metrics.val_loss == approx(val_loss, abs=1e-5)
    assert record.metrics.val_accuracy == approx(accuracy)


@pytest.mark.parametrize("named", ["train.loss=cross_entropy", "dataloader.val_collate_fn=default"])
def test_mixup_must_name_both_its_loss_and_the_validation_collate(train, named):
    with pytest.raises(UsageError, match=r"train\.loss=cross_entropy.*val_collate_fn=default"):
        train(*words("points", MIXUP, named, EVALUATED, model="Witness"))
    assert not seen()


def test_a_collate_that_keeps_the_classes_serves_validation_too(train):
    record = train(*words("points", "dataloader.collate_fn=zoo_streams.halved", EVALUATED))
    model = zoo_streams.Net()
    model.load_state_dict(load_file("run-1/model.safetensors"))
    assert record.metrics.val_loss == approx(F.cross_entropy(model(X[240:] / 2), Y[240:]).item())


def test_a_dict_batch_with_soft_labels_needs_no_loss_but_a_validation_collate():
    source, config = zoo_streams.Mapped(None), Config()
    source.collate_fn = lambda samples: {"labels": torch.tensor([[0.3, 0.7]])}
    assert training_collate(source, config)([{"label": 1}])["labels"].shape == (1, 2)
    with pytest.raises(UsageError, match="Say how validation is collated"):
        validation_collate(source, config)([{"label": 1}])


def test_a_loader_worker_outlives_sigint_and_says_so(train):
    record = train(*words("mapped", "dataloader.num_workers=1", make="interrupting"))
    assert record.losses == approx(plain_loop()[0], abs=1e-5)
    assert "Loader worker 0 got SIGINT" in Path("run-1/rank-0.log").read_text()
