"""Every model and preset trains, and the built-in ones size themselves by the data."""

import numpy as np
import pytest
import torch
from support import ROOT, TINY_GPT, cases, falls

from trainspeed.config import models
from trainspeed.config.hydra.composer import Composer
from trainspeed.config.sources import Synthetic
from trainspeed.data.sources.synthetic import generate
from trainspeed.errors import UsageError
from trainspeed.interfaces import Data
from trainspeed.models import build_model, wanted_inputs

TEXT = ["train.steps=12", "optimizer.lr=3e-3"]
FEW_IMAGES = ["data=synthetic", "model.image_size=32", "data.samples=8", "train.batch_size=8"]
SMALL = {
    "model=gpt": [*TINY_GPT, *TEXT],
    "model=gpt2": [*TINY_GPT, *TEXT, "model.vocab_size=300"],
    "model=palm": [*TINY_GPT, *TEXT],
    "model=switch": [*TINY_GPT, *TEXT],
    "model=mlp": ["train.steps=40"],
    "model=lstm": ["model.width=16", "model.window=8", "train.steps=30", "optimizer.lr=1e-2"],
    "model=resnet18": [*FEW_IMAGES, "train.steps=3", "optimizer.lr=1e-4"],
    "model=resnet50": [*FEW_IMAGES, "train.steps=4", "optimizer.lr=1e-4"],
    "model=vit": [*FEW_IMAGES, "model.layers=2", "model.width=32", "train.steps=8"],
    "model=timm": [*FEW_IMAGES, "train.steps=8"],
    "model=hf": ["model.context=16", "+model.hidden_size=32", *TEXT],
    "experiment=shakespeare_char": [*TINY_GPT, *TEXT, "optimizer.warmup_steps=2"],
}
GPU_PARAMETERS = {
    "gpt2_gpu": 124,
    "palm_gpu": 139,
    "switch_gpu": 521,
    "lstm_gpu": 31,
    "resnet18_gpu": 12,
    "resnet50_gpu": 26,
    "vit_gpu": 87,
}


def test_no_model_or_preset_is_left_out_here():
    files = [*ROOT.glob("conf/model/*.yaml"), *ROOT.glob("conf/experiment/*.yaml")]
    tested = {*SMALL, *(f"experiment={name}" for name in GPU_PARAMETERS), "model=custom"}
    assert {f"{file.parent.name}={file.stem}" for file in files} == tested


@pytest.mark.parametrize(
    "setting",
    cases(
        ["parallel=single", "parallel=ddp", "precision=amp"], lambda setting: "single" in setting
    ),
)
@pytest.mark.parametrize("choice", SMALL)
def test_the_loss_falls(train, choice, setting):
    evaluation = ["train.eval_every=100", "train.eval_samples=8", "measure.mfu=false"]
    record = train(choice, *SMALL[choice], setting, *evaluation)
    assert falls(record.losses)
    assert record.metrics.val_samples == 8


@pytest.mark.parametrize(("preset", "millions"), GPU_PARAMETERS.items())
def test_a_gpu_preset_builds_on_the_meta_device(preset, millions):
    (_, config), _ = Composer(None).single([f"experiment={preset}"])
    wanted = wanted_inputs(config.model)
    with torch.device("meta"):
        module = build_model(
            config.model, Data(None, None, wanted.shape, wanted.classes), None
        ).module
    assert all(weight.is_meta for weight in module.parameters())
    assert round(sum(weight.numel() for weight in module.parameters()) / 1e6) == millions


@pytest.mark.parametrize(
    ("config", "shape", "sizes"),
    [
        (models.Mlp(), (7,), {"outputs": 3}),
        (models.Mlp(), (5, 2), {"classes": 3}),
        (models.Lstm(), (5, 7), {"outputs": 3}),
        (models.Lstm(layers=1, dropout=0.1), (5, 7), {"classes": 3}),
        (models.ResNet(), (1, 28, 20), {"classes": 3}),
        (models.Vit(layers=1), (1, 24, 24), {"classes": 3}),
    ],
)
def test_a_model_takes_its_sizes_from_the_data(config, shape, sizes):
    module = build_model(config, Data(None, None, shape, **sizes), None).module
    assert module(torch.randn(2, *shape)).shape == (2, 3)


@pytest.mark.slow
def test_the_lstm_forecasts_the_wind_better_than_the_last_value_does(train, shared_data):
    file = shared_data("seattle-weather-hourly-normals.csv")
    words = "data=csv", f"data.path={file}", "data.target=wind", "train.eval_every=150"
    rates = "optimizer.lr=0.03", "optimizer.schedule=linear"
    record = train("model=lstm", *words, "model.width=16", "train.steps=150", *rates)
    wind = np.loadtxt(file, delimiter=",", skiprows=1, usecols=3)
    held_out = record.metrics.val_samples
    repeating = np.mean(np.diff(wind)[-held_out:] ** 2) / wind[:-held_out].var()
    assert record.facts["last_value_loss"] == pytest.approx(repeating, rel=1e-4)
    assert record.metrics.val_loss < repeating


@pytest.mark.parametrize("setting", ["precision=amp_fp16", "precision=bf16"])
def test_the_lstm_follows_fp32_in_16_bits(train, setting):
    common = ["model=lstm", *SMALL["model=lstm"], "train.steps=4", "measure.mfu=false"]
    assert train(*common, setting).losses == pytest.approx(train(*common).losses, rel=0.02)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_lstm_runs_under_torchscript_and_under_autocast_with_stock_kernels():
    module = build_model(models.Lstm(), Data(None, None, (5, 4), outputs=1), None).module
    series = torch.randn(3, 5, 4)
    torch.testing.assert_close(torch.jit.script(module)(series), module(series))
    with torch.autocast("cpu", torch.float16):
        narrow = module(series)
    torch.testing.assert_close(narrow.float(), module(series), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model=palm", "model.width=12"], "multiple of 8"),
        (["model=switch", "model.heads=3"], "does not divide"),
        (["model=switch", "model.positions=8", "data=synthetic"], "model.positions=8"),
        (["model=vit", "data=synthetic", "model.image_size=30"], "30×30"),
        (["model=lstm", "data=synthetic", "data.shape=[8]"], "[24, 4]"),
        (["model=vit", "data=synthetic", "data.classes=5", "model.classes=4"], "has 5 classes"),
        (["model=lstm", "data=text"], "reads series"),
    ],
)
def test_sizes_that_cannot_work_are_refused(command, overrides, words):
    outcome = command(*overrides)
    assert outcome.status == 2
    assert words in " ".join((outcome.out + outcome.err).split())


@pytest.mark.parametrize("config", [models.Gpt(), models.Mlp(), models.Lstm(), models.Vit()])
def test_synthetic_samples_have_the_wanted_shape_and_follow_the_seed(config):
    wanted = wanted_inputs(config)
    data, again, other = (generate(Synthetic(), wanted, seed) for seed in (1, 1, 2))
    assert (len(data.train), len(data.validation)) == (1024, 128)
    assert data.train[5][0].shape == data.shape == wanted.shape
    assert torch.equal(data.train[5][0], again.train[5][0])
    assert not torch.equal(data.train[5][0], other.train[5][0])
    assert not torch.equal(data.train[5][0], data.validation[5][0])


def test_too_much_synthetic_data_is_refused():
    with pytest.raises(UsageError, match="at most"):
        generate(Synthetic(samples=10**9), wanted_inputs(models.Mlp()), 0)
