"""A run that is resumed with another batch size or layout skips no sample and repeats none."""

import json
import random
from itertools import pairwise
from pathlib import Path

import pytest
from pictures import class_folders
from pytest import approx
from support import TINY_GPT, some
from zoo_streams import numbers, words

from trainspeed import UsageError
from trainspeed.results.checkpoints import saved


@pytest.fixture
def legs(train):
    """Trains three more steps with each setting. Gives the samples of each leg."""

    def run(data, *settings, first_release=False, **arguments):
        taken = []
        for leg, setting in enumerate(settings):
            keys = ["dataloader.num_workers=0", "train.checkpoint_every=3"]
            keys += [] if "parallel=" in setting else ["parallel=single"]
            keys += [f"train.steps={3 * leg + 3}", *setting.split(), *["train.resume=run"][:leg]]
            record = train(*words(data, *keys, model="Witness", **arguments), folder="run")
            assert (record.effective["parallel"]["name"] == "ddp") == ("ddp" in setting)
            taken.append(numbers())
            if first_release:
                file = saved(Path("run"))[0] / "checkpoint.json"
                stored = json.loads(file.read_text())
                del stored["position"], stored["stream_shards"]
                file.write_text(json.dumps(stored))
        return taken

    return run


def in_a_row(taken):
    counts = [sum(map(len, taken[:leg])) for leg in range(len(taken) + 1)]
    return [list(range(*ends)) for ends in pairwise(counts)]


WIDER, NARROWER = "parallel=ddp train.batch_size=12", "train.batch_size=4"


@pytest.mark.parametrize(
    ("data", "loader"),
    some(
        [
            ("mapped", ""),
            ("mapped", "dataloader=remote dataloader.remote_ranks=2"),
            ("streams", "dataloader.num_workers=2"),
        ],
        3,
    ),
)
def test_each_leg_begins_where_the_last_one_ended(legs, data, loader):
    settings = "train.batch_size=7", f"{WIDER} {loader}", f"{NARROWER} {loader}"
    taken = legs(data, *settings, make="numbered")
    assert list(map(len, taken)) == [21, 36, 12]
    assert taken == in_a_row(taken)


def test_a_shuffled_epoch_is_finished_before_the_next_begins(legs):
    keys = "dataloader.shuffle=true dataloader.persistent_workers=false dataloader.num_workers=1"
    first, second = legs("mapped", f"{keys} train.batch_size=50", f"{keys} train.batch_size=110")
    assert sorted(first + second[:90]) == sorted(second[90:]) == list(range(240))


@pytest.mark.slow
def test_a_stream_whose_ranks_take_turns_goes_on_with_any_ranks(legs):
    taken = legs("streams", "train.batch_size=7", WIDER, NARROWER, by="rank", make="numbered")
    assert list(map(sorted, taken)) == in_a_row(taken)


@pytest.mark.parametrize("by", some(["nothing", "rank"]))
def test_a_stream_that_counts_its_passes_is_not_moved_on_by_being_looked_at(legs, by):
    taken = legs("streams", "", "parallel=ddp", by=by, shuffle="counted", make="numbered")
    random.Random(1).shuffle(order := list(range(240)))
    assert (taken[0], set(taken[1])) == (order[:24], set(order[24:48]))


@pytest.mark.parametrize(
    ("data", "by", "settings"),
    some(
        [
            ("mapped", {}, (NARROWER, WIDER)),
            ("streams", {"by": "rank"}, (NARROWER, WIDER)),
            ("streams", {"by": "rank"}, (WIDER, NARROWER)),
            ("streams", {"by": "nothing"}, (WIDER, NARROWER)),
        ]
    ),
)
def test_a_checkpoint_of_the_first_release_gives_its_position_too(legs, data, by, settings):
    taken = legs(data, *settings, make="numbered", first_release=True, **by)
    assert list(map(sorted, taken)) == in_a_row(taken)


@pytest.mark.slow
@pytest.mark.parametrize("layout", some(["parallel=ddp", "parallel=single"]))
def test_the_shards_of_workers_each_go_on_at_another_batch_size(legs, layout):
    sizes = (f"{layout} dataloader.num_workers=2 train.batch_size={n}" for n in (8, 4, 12))
    flat = [n for leg in legs("streams", *sizes, by="rank+worker", make="numbered") for n in leg]
    shards = 4 if layout == "parallel=ddp" else 2
    assert len(flat) == 72
    for shard in range(shards):
        own = [number for number in flat if number % shards == shard]
        assert own == list(range(shard, 240, shards))[: len(own)]


@pytest.mark.parametrize(
    ("by", "first", "second"),
    some(
        [
            ("rank+halves", "", "parallel=ddp"),
            ("group+halves", "parallel=ddp", ""),
            ("worker", "dataloader.num_workers=2", ""),
        ],
        3,
    ),
)
def test_shards_that_cannot_be_matched_stop_a_resume(legs, by, first, second):
    with pytest.raises(UsageError, match="would skip some samples and repeat others"):
        legs("streams", first, second, by=by, make="numbered")


def test_other_shards_can_be_allowed(legs):
    settings = "", "parallel=ddp train.allow_changed_data=true"
    taken = legs("streams", *settings, by="rank+halves", make="numbered")
    assert sorted(taken[1]) == [*range(12, 24), *range(132, 144)]


@pytest.mark.parametrize("kind", some(["text", "images"]))
def test_files_go_on_at_the_same_sample_with_the_same_crop(train, kind):
    common = ["optimizer=sgd", "optimizer.lr=0", "measure.mfu=false", "train.checkpoint_every=2"]
    if kind == "text":
        common += TINY_GPT
    else:
        common += ["model=custom", "model._target_=zoo_images.SmallCnn", "dataloader=fast"]
        common += ["data=images", f"data.path={class_folders('set')}", "data.size=16"]
    whole = train(*common, "train.batch_size=4", "train.steps=6").losses
    train(*common, "train.batch_size=4", "train.steps=2", folder="run")
    wider = train(
        *common, "train.batch_size=8", "train.steps=4", "parallel=ddp", "train.resume=run"
    )
    assert len(set(whole)) == 6
    assert wider.losses[2:] == approx([sum(whole[2:4]) / 2, sum(whole[4:]) / 2], abs=1e-6)
