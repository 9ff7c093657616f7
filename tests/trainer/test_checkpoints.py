"""Runs that are cut off, and go on."""

import json
import os
import pickle
import random
import shutil
import time
from pathlib import Path

import by_hand
import pytest
from by_hand import SGD, net
from pytest import approx
from support import ROOT, TINY_GPT, some, start, wait_until

from trainspeed import UsageError, load_run
from trainspeed.results.checkpoints import checksum, saved

EVERY_4 = "train.checkpoint_every=4"


def steps_saved(run):
    return [int(folder.name[5:]) for folder in saved(Path(run))]


def saving(*more, steps=20, **arguments):
    """With dropout and a new order in each epoch, which a resumed run must go on with."""
    more = EVERY_4, "dataloader.shuffle=true", "train.eval_every=4", "measure.mfu=false", *more
    return net("Splittable", *more, steps=steps, **{"dropout": 0.3} | arguments)


@pytest.mark.parametrize(
    "setting",
    some(
        [
            "+model.norm=true",
            "precision=amp_fp16 precision.loss_scale=1e7",
            "precision=amp precision.switch_at=3 precision.switch_to=fp32",
            "parallel=ddp precision=bf16_master optimizer=sgd optimizer.momentum=0.9",
            "parallel=zero1 +model.spare=true",
            "parallel=fsdp dataloader.num_workers=1",
            "parallel=tp",
            "parallel=pp",
        ]
    ),
)
def test_a_resumed_run_has_the_uninterrupted_runs_numbers_exactly(train, setting):
    whole = train(*saving(*setting.split(), "train.checkpoint_keep=9", steps=12), folder="whole")
    assert steps_saved("whole") == [12, 8, 4]
    resumed = train(*saving(*setting.split(), steps=12), f"train.resume={saved(Path('whole'))[2]}")
    assert (resumed.losses, resumed.grad_norms) == (whole.losses, whole.grad_norms)
    assert resumed.evaluations == whole.evaluations
    assert resumed.metrics.skipped_steps == whole.metrics.skipped_steps
    assert resumed.metrics.timed_steps == 6


@pytest.mark.slow
def test_a_checkpoint_moves_from_each_layout_to_the_next(train):
    common = ["model=switch", *TINY_GPT, "train.checkpoint_every=9", "measure.mfu=false"]
    layouts = ["ddp", "single", "fsdp", "pp", "zero1", "tp", "ep", "single"]
    for place, layout in enumerate(layouts):
        more = [f"parallel={layout}", f"train.steps={2 * place + 2}", "train.resume=run"]
        record = train(*common, *more, folder="run")
        assert (record.resumed_from is None) == (place == 0)
    assert record.losses == approx(train(*common, "train.steps=16").losses, abs=1e-4)
    assert steps_saved("run") == [16, 14, 12]


def test_a_run_that_is_killed_again_and_again_ends_with_the_same_losses(train):
    """It saves in every step, so a kill at a random moment mostly falls into a save."""
    chosen = saving("parallel=ddp", "train.checkpoint_every=1", "train.resume=run", steps=60)
    for _ in range(2):
        reached = max(steps_saved("run"), default=0)
        with start(*chosen, "hydra.run.dir=run") as process:
            wait_until(lambda at=reached: max(steps_saved("run"), default=0) > at + 1)
            time.sleep(random.uniform(0, 0.05))
            process.kill()
        assert load_run("run").status == "interrupted"
    resumed, whole = train(*chosen, folder="run"), train(*saving("parallel=ddp", steps=60))
    assert resumed.resumed_from and resumed.losses == whole.losses
    assert not list(Path("run/checkpoints").glob(".*"))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["single", "ddp"])
def test_sigterm_saves_the_step_that_it_falls_in(command, train, parallel):
    chosen = saving(f"parallel={parallel}", "train.checkpoint_every=100", steps=100)
    stop = ["+callbacks.a._target_=zoo.Die", "+callbacks.a.at=2"]
    status, _, err = command(
        *chosen, *stop, f"+callbacks.a.supervisor={os.getpid()}", "hydra.run.dir=cut"
    )
    [step] = steps_saved("cut")
    assert status == 130 and f"saved at step {step}" in err and "train.resume=" in err
    assert len(load_run("cut").losses) == step < 100
    assert train(*chosen, "train.resume=cut").losses == train(*chosen).losses


@pytest.mark.parametrize("name", some(["__0_0.distcp", ".metadata", "checkpoint.json"]))
@pytest.mark.parametrize("harm", some(["cut", "removed"]))
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(train, name, harm):
    whole = train(*saving(steps=8), folder="run")
    file = saved(Path("run"))[0] / name
    file.unlink() if harm == "removed" else file.write_bytes(file.read_bytes()[:-9])
    resumed = train(*saving(steps=8), "train.resume=run", folder="run")
    assert str(file) in resumed.warnings[0] and "from step 4" in resumed.warnings[0]
    assert resumed.losses == whole.losses


def test_one_changed_bit_is_noticed(train):
    train(*saving(steps=4), folder="run")
    [file] = Path("run").rglob("*.distcp")
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
    with pytest.raises(UsageError, match=r"No checkpoint .* is whole.*distcp is damaged"):
        train(*saving(), "train.resume=run")


class _Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_resuming_runs_no_pickled_code(train):
    train(*saving(steps=4), folder="run")
    [folder] = saved(Path("run"))
    (folder / ".metadata").write_bytes(pickle.dumps(_Payload()))
    index = json.loads((folder / "checkpoint.json").read_text())
    index["checksums"][".metadata"] = checksum(folder / ".metadata")
    (folder / "checkpoint.json").write_text(json.dumps(index))
    with pytest.raises(UsageError, match="could run code"):
        train(*saving(), "train.resume=run")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_a_run_that_died_before_its_first_checkpoint_loses_nothing(train):
    def dying(at, *more, folder):
        Path("died").unlink(missing_ok=True)
        die = "+callbacks.a._target_=zoo.Die", f"+callbacks.a.at={at}"
        return train(*saving(*die, *more), folder=folder, status="failed")

    dying(2, folder="first")
    afresh = train(*saving(steps=8), "train.resume=first", folder="second")
    assert "starts from the beginning" in afresh.warnings[0]
    dying(10, "train.resume=second", folder="third")
    last = train(*saving(), "train.resume=third")
    assert last.resumed_from.endswith("second/checkpoints/step-000000008")
    assert last.losses == train(*saving()).losses


def test_a_finished_run_resumes_to_its_weights_and_no_rate(command, train):
    whole = train(*saving(steps=8), folder="run")
    status, out, err = command(*saving(steps=8), "train.resume=run", "hydra.run.dir=again")
    again = load_run("again")
    assert status == 0 and "No steps are left" in out + err
    assert (again.losses, again.metrics.samples_per_s) == (whole.losses, None)
    assert checksum(Path("again/model.safetensors")).split("-")[0] != "0"


@pytest.mark.slow
def test_a_resumed_run_keeps_its_wandb_run(train):
    first = train(*saving("wandb.mode=offline", steps=4), folder="run")
    assert train(*saving("wandb.mode=offline"), "train.resume=run").wandb["id"] == first.wandb["id"]


def test_a_new_run_in_the_same_folder_keeps_the_earlier_ones_files(train):
    train(*saving(steps=8), folder="run")
    weights = Path("run/model.safetensors").read_bytes()
    train(*saving(steps=4), "train.weights=run/model.safetensors", folder="run")
    assert steps_saved("run") == [4]
    assert len(list(Path("run/earlier-checkpoints-1").iterdir())) == 2
    assert Path("run/earlier-model-1.safetensors").read_bytes() == weights


@pytest.mark.parametrize(
    ("words", "message"),
    some(
        [
            ("train.resume=nowhere", "is not a folder"),
            ("train.resume=.", "has no checkpoints"),
            ("train.resume=run train.steps=2", "past train.steps=2"),
            ("train.resume=run optimizer=sgd", "was trained with optimizer.name=adamw"),
            ("train.resume=run +model.hidden=8", "differ in blocks.0.up.weight"),
            ("train.resume=run +model.layers=1", "differ in blocks.1"),
            ("train.resume=run -m seed=1,2", "is for a single run"),
        ],
        3,
    ),
)
def test_what_cannot_be_resumed_is_refused(command, train, words, message):
    train(*saving(steps=4), folder="run")
    status, _, err = command(*saving(), *words.split())
    assert status == 2 and message in err and "Traceback" not in err


def test_a_changed_setting_is_named(train):
    train(*saving(steps=4), folder="run")
    resumed = train(*saving("optimizer.lr=0.5", steps=6), "train.resume=run")
    assert "optimizer.lr (0.001 to 0.5)" in resumed.warnings[0]


def test_a_checkpoint_of_format_1_opens(train):
    """Two ranks under FSDP wrote it, at step 4."""
    shutil.copytree(ROOT / "tests/fixtures/checkpoint-v1", "old")
    resumed = train(*net("Net", *SGD, steps=8), "train.resume=old")
    assert resumed.losses == approx(by_hand.loop(steps=8)[1], abs=1e-5)
    assert resumed.resumed_from


@pytest.mark.parametrize(("every", "kept"), [("2", [2]), ("null", [])])
def test_ruined_weights_are_not_saved(train, every, kept):
    more = f"train.checkpoint_every={every}", "train.checkpoint_keep=1", "measure.mfu=false"
    record = train(*net("Ruined", *more, steps=4), folder="run", status="diverged")
    assert "NaN after step 4" in record.error and steps_saved("run") == kept
    assert not Path("run/model.safetensors").exists()


@pytest.mark.slow
def test_going_back_to_an_older_checkpoint_keeps_the_later_ones_apart(train):
    whole = train(*saving(steps=12), folder="run")
    weights = Path("run/model.safetensors").read_bytes()
    back = train(*saving(steps=8), f"train.resume={saved(Path('run'))[2]}", folder="run")
    assert back.losses == whole.losses[:8] and steps_saved("run") == [8]
    assert len(list(Path("run/earlier-checkpoints-1").iterdir())) == 3
    assert Path("run/earlier-model-1.safetensors").read_bytes() == weights
    train(*saving(steps=12), "train.resume=run/earlier-checkpoints-1/step-000000004", folder="run")
    assert len(list(Path("run/earlier-checkpoints-2").iterdir())) == 1


def test_a_stretched_schedule_and_an_added_argument_are_named(train):
    train(*saving("optimizer.schedule=cosine", steps=4), folder="run")
    more = "optimizer.schedule=cosine", "+data.count=50", "train.resume=run"
    warning = train(*saving(*more, steps=6)).warnings[0]
    assert "train.steps (4 to 6)" in warning and "count (None to 50)" in warning
