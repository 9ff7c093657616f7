"""The loaders beside dataloader=torch give its samples, in its order."""

import time
from types import SimpleNamespace

import pytest
import torch
from pictures import class_folders, joined, opened, picture, save, worst_error
from support import falls, own, some

from trainspeed.config.loaders import LoaderConfig
from trainspeed.config.schema import Config
from trainspeed.data.loaders.batch_layout import BatchLayout
from trainspeed.interfaces import Data, Task
from trainspeed.trainer.build.loader import general_loaders
from trainspeed.trainer.device import Device
from trainspeed.trainer.epochs import Epochs

SMALL_CNN = ("model=custom", "model._target_=zoo_images.SmallCnn", "measure.mfu=false")
EXACT = {"cache_side": "full"}


def on_images(root, *overrides):
    return (*SMALL_CNN, "data=images", f"data.path={root}", "data.size=32", *overrides)


@pytest.mark.parametrize("name", ["fast", "cached"])
@pytest.mark.parametrize(
    ("workers", "ranks", "parts"), [(0, 1, 1), (3, 1, 2), (2, 2, 1), (5, 4, 1)]
)
def test_same_samples_crops_and_flips_as_the_stock_loader(name, workers, ranks, parts):
    root = class_folders("set", each=7)
    stock = opened(root, seed=3).loader
    keys = {"num_workers": workers, "seed": 3, "train": {"grad_accum": parts}, **EXACT}
    feeds = [opened(root, name, rank=rank, ranks=ranks, **keys).loader for rank in range(ranks)]
    for start in (0, 6):
        steps = zip(*(loader.batches(start) for loader in feeds), strict=True)
        images, labels = joined((batch for step in steps for batch in step), 5 * ranks)
        wanted = joined(stock.batches(0), start + 5)
        assert labels == wanted[1][4 * start :]
        assert worst_error(images, wanted[0][4 * start :]) < 0.5
    assert len(next(feeds[0].batches(0)).micro_batches) == parts


@pytest.mark.parametrize("name", ["torch", "fast", "cached"])
def test_an_image_is_cropped_anew_whenever_it_is_read(name):
    save(picture(0), "set/one/only.jpg")
    images, _ = joined(opened("set", name).loader.batches(0), 3)
    assert torch.pdist(images.flatten(1), 1).min() / images[0].numel() > 3


@pytest.mark.parametrize("name", ["fast", "cached"])
def test_large_images_are_decoded_smaller_and_show_the_same(name):
    for number, side in enumerate((150, 333, 801)):
        save(picture(number, side, side * 2 // 3), f"set/{number}/0.jpg", quality=95)
    images, wanted = (joined(opened("set", n).loader.batches(0), 6)[0] for n in (name, "torch"))
    # A crop begins on a whole pixel of the smaller image.
    assert 0 < worst_error(images, wanted) < 6


@pytest.mark.parametrize("name", ["fast", "cached"])
@pytest.mark.parametrize("limit", [None, 5])
def test_each_validation_image_comes_once_over_the_ranks(name, limit):
    root = class_folders("set", each=7)
    keys = {"data": {"val_fraction": 0.5}, "train": {"eval_samples": limit}, "ranks": 2}
    count = 0
    for rank in range(2):
        stock = joined(opened(root, rank=rank, **keys).loader.validation())
        loader = opened(root, name, rank=rank, num_workers=2, **keys).loader
        with torch.inference_mode():
            images, labels = joined(loader.validation())
        assert labels == stock[1]
        assert worst_error(images, stock[0]) < 0.5
        count += len(labels)
    assert count == (limit or 8)


def test_loader_threads_leave_the_trainers_thread_count_alone():
    before = torch.get_num_threads()
    next(opened(class_folders("set"), "fast", num_workers=2).loader.batches(0))
    assert torch.get_num_threads() == before


@pytest.mark.parametrize("name", ["fast", "cached"])
def test_images_come_in_the_default_dtype_that_a_user_has_set(name):
    root = class_folders("set")
    torch.set_default_dtype(torch.float64)
    try:
        images, wanted = (
            next(opened(root, each, **EXACT).loader.batches(0)).micro_batches[0][0]
            for each in (name, "torch")
        )
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(images, wanted, atol=0.04, rtol=0)


class OneFile:
    """Like a data set that seeks and reads: a second reader would move its position."""

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.position = index
        time.sleep(0.001)
        return self.position, index


def test_one_loader_thread_means_one_reader_at_a_time(tmp_path):
    source, batch_layouts = (
        OneFile(),
        [BatchLayout(rank, 2, 1, 4, Epochs(None, 8)) for rank in range(2)],
    )
    config = Config(dataloader=LoaderConfig("fast", 1, pin_memory=False))
    context = SimpleNamespace(emit=print, scratch=tmp_path)
    feeds = general_loaders(
        config, context, Data(source, source), Task(), batch_layouts, Device(), None
    )
    streams = [loader.batches(0) for loader in feeds]  # as a loader rank has for two trainers
    batches = [next(stream) for _ in range(3) for stream in streams]
    batches += [next(feeds[0].validation()), *map(next, streams * 2)]
    assert all(torch.equal(*batch.micro_batches[0]) for batch in batches)


def test_every_loader_trains_alike(train):
    root = class_folders("set", each=8)
    common = on_images(root, "train.steps=8", "train.eval_every=8", "dataloader.cache_side=full")
    stock = train(*common, "dataloader.num_workers=2")
    for more in (["dataloader=fast"], ["dataloader=cached", "parallel=ddp", "train.grad_accum=2"]):
        record = train(*common, *more, "runtime.channels_last=true")
        assert record.losses == pytest.approx(stock.losses, rel=2e-3)
        assert record.metrics.val_loss == pytest.approx(stock.metrics.val_loss, rel=2e-3)
        assert record.metrics.val_samples == 2


def test_with_no_path_there_are_jpegs_to_learn_from(train):
    record = train(
        *SMALL_CNN, "data=images", "data.size=16", "dataloader=cached", "optimizer.lr=0.01"
    )
    assert record.facts["train_images"] == 180
    assert falls(record.losses)


@pytest.mark.slow
def test_a_bad_file_ends_a_run_with_one_short_error(command):
    (class_folders("set") / "bee/3.jpg").write_text("not an image")
    for loader in ("dataloader.num_workers=2", "dataloader=fast", "dataloader=cached"):
        status, _, error = command(*on_images("set", loader, "data.val_fraction=0"))
        assert (status, error.count("\n")) == (2, 1), error
        assert "set/bee/3.jpg is none of JPEG" in error


@pytest.mark.parametrize(
    ("data", "why"),
    some([("Plain", None), ("Noisy", "random generators"), ("Stream", "is iterable")]),
)
def test_fast_reads_any_data_set_as_the_stock_loader_does(train, data, why):
    common = *own("Dropping", data, "zoo_images"), "train.steps=12", "measure.mfu=false"
    common = *common, "train.eval_every=6", "dataloader.num_workers=3"
    stock, fast = train(*common), train(*common, "dataloader=fast")
    assert (fast.losses, fast.evaluations) == (stock.losses, stock.evaluations)
    explained = [note for note in fast.notes if "not threads" in note]
    assert [why in note for note in explained] == ([True] if why else [])


def test_fast_reads_on_threads_of_the_ranks_own_process(train):
    common = *own("Dropping", "Located", "zoo_images"), "train.steps=4", "measure.mfu=false"
    record = train(*common, "dataloader=fast")
    assert record.effective["dataloader"]["num_workers"] == 1
    with open("readers") as readers:  # noqa: PTH123
        assert set(readers.read().split()) == {"MainThread", "loader_0"}


def test_replay_gives_the_first_batch_again_and_says_so(train):
    common = *own("Linear", "Noisy", "zoo_images"), "train.steps=5", "optimizer.lr=0"
    stock = train(*common, "measure.mfu=false", "train.eval_every=5")
    replay = train(*common, "measure.mfu=false", "train.eval_every=5", "dataloader=replay")
    assert len(set(stock.losses)) == 5
    assert replay.losses == [stock.losses[0]] * 5
    assert replay.evaluations == stock.evaluations
    assert any("loss means nothing" in note for note in replay.notes)


def test_the_cache_is_for_images_only(command):
    status, _, error = command("model=mlp", "dataloader=cached")
    assert status == 2
    assert "needs data=images" in error


def test_a_sweep_of_loaders_passes_parity_and_never_recommends_replay(sweep):
    for number in range(4):  # large enough to be decoded at a smaller scale
        save(picture(number, 300, 200), f"set/{number}/0.jpg")
    grid = "dataloader=torch,fast,cached,replay", "sweep.repeats=1", "train.steps=3"
    summary = sweep(*on_images("set", *grid, "dataloader.cache_dir=cache", "train.batch_size=4"))
    assert [row.parity for row in summary.rows] == ["equivalent"] * 3 + ["different_algorithm"]
    assert [row.rank is None for row in summary.rows] == [False] * 3 + [True]


def test_the_loader_can_be_timed_without_its_model(train):
    record = train("model=gpt2", "measure.loader_only=true", "parallel=ddp")
    assert (record.facts["parameters"], set(record.losses), record.metrics.mfu) == (1, {0}, None)
    assert record.metrics.tokens_per_s == pytest.approx(32 * record.metrics.samples_per_s)
    assert any("no model runs" in note for note in record.notes)
