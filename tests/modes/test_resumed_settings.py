"""What `train.resume` takes from the earlier run, and what it refuses to lose."""

import json
import math
import os
import shutil
import sys
from pathlib import Path

import by_hand
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx
from safetensors.torch import load_file
from support import ROOT, own, some

from trainspeed import UsageError, load_run
from trainspeed.config.hydra.composer import Composer
from trainspeed.config.hydra.override_syntax import parsed, spelled
from trainspeed.config.hydra.resume_overrides import as_stored, restated, storable
from trainspeed.config.parse import plain
from trainspeed.results import data_stamps
from trainspeed.results.checkpoints import saved
from trainspeed.results.data_stamps import content_stamp

QUICK = ("train.batch_size=8", "train.checkpoint_every=2", "measure.mfu=false")
MINE = [*own("Net", "rows", "zoo_hydra", data__count=20), "optimizer=sgd", *QUICK]
PRESET = """defaults:
  - override /model: mlp
  - override /precision: amp
model: {width: 7}
train: {steps: 500}
optimizer: {lr: 0.5}
"""


@pytest.fixture(autouse=True)
def _own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])


def steps_saved(run):
    return [int(folder.name[5:]) for folder in saved(Path(run))]


def resumed(first, typed, presets_then=None, presets_now=None):
    """The config of a command that resumes the run of the command `first`."""
    (earlier, config), _ = Composer(presets_then).single(first.split())
    composer = Composer(presets_now)
    words = restated(composer, typed.split(), as_stored(storable(plain(config))), earlier)
    return composer.single(words)[0][1]


def config_of(words, presets=None):
    return Composer(presets).single(words.split())[0][1]


def write_preset(text=PRESET, name="mine"):
    Path("yaml/experiment").mkdir(parents=True, exist_ok=True)
    Path(f"yaml/experiment/{name}.yaml").write_text(text)


CUSTOM = "model=custom model._target_=a.B data._target_=a.C"
CALLBACK = "+callbacks.a._target_=a.B"


@pytest.mark.parametrize(
    ("first", "typed", "as_if"),
    some(
        [
            ("experiment=shakespeare_char seed=3", "", None),
            ("model=resnet50 data=synthetic data.shape=[3,8,8] wandb.tags=[a,'b,c']", "", None),
            (
                f"{CUSTOM} +model.most=inf +model.names={{0:cat}} +model.more={{}} +data.n='7'",
                "",
                None,
            ),
            ("model=mlp data=csv data.path=t.csv data.target=y train.steps=9", "model=mlp", None),
            (f"{CUSTOM} +data.count=20", CUSTOM, None),
            ("experiment=shakespeare_char", "model=gpt optimizer=adamw", None),
            ("precision=amp precision.loss_scale=8", "precision=fp32", "precision.loss_scale=8"),
            (
                "parallel=hsdp parallel.nproc=4 parallel.shard=2",
                "parallel=ddp",
                "parallel=ddp parallel.nproc=4",
            ),
            ("parallel=ddp parallel.nproc=4", "parallel=single", "parallel=single"),
            ("parallel=single parallel=ddp", "parallel=single", "parallel=single"),
            ("parallel=ddp", "parallel=fsdp parallel=ddp", None),
            (f"{CUSTOM} +data.count=20", "+data.count=5 data.count=6", f"{CUSTOM} +data.count=6"),
            (
                "dataloader.shuffle=false",
                "dataloader=fast",
                "dataloader=fast dataloader.shuffle=false",
            ),
            ("data.tokenizer=char", "data=synthetic", "data=synthetic"),
            ("train.batch_per_rank=4", "train.batch_size=32", "train.batch_size=32"),
            (f"{CUSTOM} +data.count=20", "data.count=5", f"{CUSTOM} +data.count=5"),
            (f"{CUSTOM} +data.count=20", "+data.count=5", f"{CUSTOM} +data.count=5"),
            (f"{CUSTOM} +data.count=20", "++data.count=5", f"{CUSTOM} +data.count=5"),
            (f"{CUSTOM} +data.count=20", "~data.count", CUSTOM),
            (f"{CALLBACK} train.clip=1", "~callbacks.a ~train.clip", "seed=0"),
            (CALLBACK, "+callbacks.a={every:2}", f"{CALLBACK} +callbacks.a.every=2"),
            ("train.resume=older train.allow_changed_data=true sweep.repeats=9", "", "seed=0"),
            ("+hydra.job.env_set.A=b", "", "+environ.A=b"),
        ],
        3,
    ),
)
def test_what_is_typed_wins_and_the_rest_is_the_earlier_runs(first, typed, as_if):
    assert resumed(first, typed) == config_of(as_if or first)


def test_a_preset_is_not_needed_again():
    write_preset()
    first = "experiment=mine optimizer.lr=0.25"
    assert resumed(first, "", "yaml") == config_of(first, "yaml")


def test_a_preset_that_is_named_again_brings_its_edits_and_undoes_no_override():
    write_preset()
    shutil.copytree("yaml", "then")
    write_preset(PRESET.replace("500", "900"))
    first = "experiment=mine optimizer.lr=0.25 precision=bf16"
    config = resumed(first, "experiment=mine", "then", "yaml")
    assert (config.train.steps, config.optimizer.lr, config.precision.name) == (900, 0.25, "bf16")


def test_a_new_preset_wins_also_with_values_that_are_the_defaults():
    write_preset("defaults:\n  - override /precision: fp32\noptimizer: {lr: 1e-3}\n")
    first = "model=mlp precision=amp optimizer.lr=0.25 seed=4"
    assert resumed(first, "experiment=mine", None, "yaml") == config_of("model=mlp seed=4")


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
_KEYS = st.from_regex(r"[a-z][a-z .:]{0,3}[a-z]_", fullmatch=True)


@settings(max_examples=40)
@given(
    st.recursive(_SCALARS, lambda each: st.lists(each) | st.dictionaries(_KEYS, each), max_leaves=6)
)
def test_hydra_reads_a_value_as_it_was_before_it_was_spelled(value):
    assert repr(parsed(f"a={spelled(value)}").value()) == repr(value)


def test_a_folders_name_alone_goes_on_to_the_same_end(command, train):
    whole = train(*MINE, "train.steps=8", "train.checkpoint_keep=9", folder="whole")
    shutil.copytree(saved(Path("whole"))[2], "cut/checkpoints/step-000000004")
    status, _, err = command("train.resume=cut", "hydra.run.dir=rest")
    assert status == 0, err
    assert load_run("rest").losses == whole.losses and load_run("rest").metrics.timed_steps < 4
    # Not the files' bytes: safetensors writes its metadata in another order each time.
    resumed, unbroken = load_file("rest/model.safetensors"), load_file("whole/model.safetensors")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert "count: 20" in command("train.resume=cut", "--cfg", "job").out


def test_a_forgotten_override_does_not_change_the_data(train):
    train(*MINE, "train.steps=6", folder="run")
    forgetful = [word for word in MINE if "count" not in word]
    again = train(*forgetful, "train.steps=12", "train.resume=run", folder="run")
    assert again.losses == train(*MINE, "train.steps=12").losses
    assert steps_saved("run") == [12, 10, 8] and not list(Path("run").glob("earlier-check*"))


def test_a_resume_that_changes_the_training_keeps_the_earlier_files(train):
    first = train(*MINE, "train.steps=6", folder="run")
    weights = Path("run/model.safetensors").read_bytes()
    other = train("train.resume=run", "train.steps=12", "optimizer.lr=0.5", folder="run")
    assert other.losses[:6] == first.losses and steps_saved("run") == [12, 10, 8]
    assert len(list(Path("run/earlier-checkpoints-1").iterdir())) == 3
    assert Path("run/earlier-model-1.safetensors").read_bytes() == weights


def test_a_run_that_was_cut_off_as_it_started_begins_with_its_own_settings(train):
    words = [*MINE, "train.steps=4"]
    Path("cut/.hydra").mkdir(parents=True)
    Path("cut/.hydra/overrides.yaml").write_text(json.dumps(words))
    assert train("train.resume=cut").losses == train(*words).losses


def test_a_checkpoint_of_format_1_resumes_by_its_name(train):
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", "old")
    record = train("train.resume=old", "train.steps=8")
    assert record.losses == approx(by_hand.loop(steps=8)[1], abs=1e-5)
    assert record.world_size == 2 and not record.config["parallel"]["sync_batch_norm"]


def test_paths_and_code_are_found_from_another_folder(train, monkeypatch):
    for folder, seed in {"project": 5, "elsewhere": 6}.items():
        Path(folder).mkdir()
        Path(folder, "seed").write_text(str(seed))
    Path("project/split").mkdir()
    Path("project/local.py").write_text("from zoo_hydra import Net, rows\n")
    monkeypatch.chdir("project")
    words = [*own("Net", "rows", "local", data__path="seed", model__part="split"), *QUICK]
    train(*words, "train.steps=2", folder="run")
    whole = train(*words, "train.steps=4")
    monkeypatch.chdir("../elsewhere")
    rest = train("train.resume=../project/run", "train.steps=4")
    assert rest.losses == whole.losses and rest.config["model"]["part"] == "split"
    assert not [warning for warning in rest.warnings if "Changed" in warning]


def test_changed_data_stops_a_resume_and_moved_data_does_not(train):
    def write(name, sign):
        Path(name).write_text("x,y\n" + "".join(f"{i / 8},{sign * i / 8}\n" for i in range(99)))

    write("t.csv", 1)
    table = "model=mlp", "data=csv", "data.path=t.csv", "data.target=y", *QUICK
    train(*table, "train.steps=2", folder="run")
    whole = train(*table, "train.steps=4")
    shutil.copy("t.csv", "copy.csv")
    write("t.csv", -1)
    with pytest.raises(UsageError, match=r"changed .*t\.csv.*train\.allow_changed_data=true"):
        train("train.resume=run", "train.steps=4", folder="run")
    assert load_run("run").status == "ok" and steps_saved("run") == [2]

    moved = train("train.resume=run", "train.steps=4", "data.path=copy.csv")
    assert moved.losses == whole.losses
    assert not [warning for warning in moved.warnings if "Changed" in warning]
    allowed = train(
        "train.resume=run", "train.steps=4", "train.allow_changed_data=true", folder="run"
    )
    assert allowed.losses[2] != whole.losses[2] and "t.csv" in allowed.warnings[0]
    assert Path("run/earlier-checkpoints-1/step-000000002").is_dir()


def test_starting_weights_may_be_gone_unless_they_prepare_the_data(train):
    Path("t.csv").write_text("x,y\n" + "".join(f"{i / 8},{i / 4}\n" for i in range(99)))
    table = ["model=mlp", "data=csv", "data.path=t.csv", "data.target=y", *QUICK]
    for name, words in {"own": MINE, "table": table}.items():
        train(*words, "train.steps=2", folder="first")
        train(*words, "train.steps=2", "train.weights=first/model.safetensors", folder=name)
        shutil.rmtree("first")
    assert len(train("train.resume=own", "train.steps=4").losses) == 4
    with pytest.raises(UsageError, match=r"model\.safetensors, which is gone"):
        train("train.resume=table", "train.steps=4")


def test_the_first_releases_result_tells_of_changed_data(train):
    Path("seed").write_text("1")
    train(*MINE, "+data.path=seed", "+model.most=inf", "train.steps=2", folder="run")
    index = saved(Path("run"))[0] / "checkpoint.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"origin": None}))
    train("train.resume=run", "train.steps=4", "+model.out=.")
    assert json.loads(Path("seen.json").read_text())["most"] == math.inf
    Path("seed").write_text("2")
    with pytest.raises(UsageError, match="The data has changed"):
        train("train.resume=run", "train.steps=4")


@pytest.mark.parametrize("read_up_to", [2**26, 2**10])
def test_a_stamp_goes_by_content(monkeypatch, read_up_to):
    monkeypatch.setattr(data_stamps, "_READ_UP_TO", read_up_to)
    Path("a/cats").mkdir(parents=True)
    for name in "123":
        Path("a/cats", name).write_bytes(bytes(3000))
    shutil.copytree("a", "b")
    os.utime("b/cats/1", (0, 0))
    Path("b/cats/.DS_Store").write_text("a file manager's")
    assert content_stamp("a") == content_stamp("b")
    assert content_stamp("a/cats/1") == content_stamp("b/cats/1")
    Path("b/cats/1").write_bytes(bytes(2999) + b"x")
    assert content_stamp("a") != content_stamp("b")
    assert content_stamp("a/cats/1") != content_stamp("b/cats/1")
