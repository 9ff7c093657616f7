"""Rows that differ in the user's own keys are held against the first, and sweeps against sweeps."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import zoo
import zoo_kernels
from pytest import approx
from support import ROOT, cases

from trainspeed.config.machine import without_gpus
from trainspeed.config.resolve import resolve
from trainspeed.config.schema import Config
from trainspeed.errors import UsageError
from trainspeed.parity.compare import judge, other_start
from trainspeed.parity.peers import Peers
from trainspeed.results.snapshot import load_snapshot

ONCE = ("sweep.repeats=1", "train.steps=2", "measure.mfu=false")
MODEL = (
    "model=custom",
    "model._target_=zoo_kernels.Model",
    "data=custom",
    "data._target_=zoo.points",
    *ONCE,
)

HONEST_KERNELS = ["backward", "renamed_norm", "one_matmul", "einsum", "tiled", "by_tanh"]
HONEST_KERNELS += ["double", "recomputed", "fresh_buffer", "mean_by_hand"]
FAULTY_KERNELS = {
    "straight_through": "The gradient of ",
    "missing_term": "The gradient of ",
    "missing_factor": "The gradient of ",
    "wrong_sign": "The gradient of ",
    "swapped": "The gradient of ",
    "last_column": "The gradient of ",
    "unbiased_norm": "The gradient of ",
    "detached_bias": "The gradient of head.bias is off by 100%",
    "second_step": "The second step's gradient of ",
    "stale_buffer": "The second step's gradient of ",
    "momentum": "the buffer mean is off by",
    "frozen_statistics": "the buffer mean is off by 100%",
}
HONEST_LOSSES = ("by_logsumexp", "by_one_hot", "by_chunks")
FAULTY_LOSSES = {
    "over_all_classes": "0.25 times as long",
    "in_bits": "1.4427 times as long",
    "softmax_twice": "The gradient of ",
    "maximum_left_out": "step 1's loss is",
}


def verdicts(summary):
    return [row.parity for row in summary.rows]


def assert_sorted_out(summary, honest, faults):
    first, *rows = summary.rows
    assert (first.parity, first.compared_with) == ("equivalent", "itself in fp32")
    assert verdicts(summary)[1:] == ["equivalent"] * len(honest) + ["mismatch"] * len(faults)
    assert {row.compared_with for row in rows} == {first.label}
    for row, words in zip(rows[len(honest) :], faults.values(), strict=True):
        assert words in row.parity_reason and row.rank is None, row.label


def test_faulty_kernels_are_mismatches_and_honest_rewrites_pass(sweep):
    kernels = ",".join(["stock", *HONEST_KERNELS, *FAULTY_KERNELS])
    assert_sorted_out(sweep(*MODEL, f"+model.kernel={kernels}"), HONEST_KERNELS, FAULTY_KERNELS)


def test_faulty_losses_are_mismatches_and_honest_rewrites_pass(sweep):
    losses = ",".join(f"zoo_kernels.{name}" for name in (*HONEST_LOSSES, *FAULTY_LOSSES))
    summary = sweep(*MODEL, f"train.loss=cross_entropy,{losses}")
    assert_sorted_out(summary, HONEST_LOSSES, FAULTY_LOSSES)


@pytest.mark.slow
def test_a_wrong_kernel_is_found_in_every_setting_and_the_table_names_its_peer(command):
    grid = "+model.kernel=stock,backward,missing_term", "precision=amp", "parallel=single,ddp"
    out = command("-m", *MODEL, *grid, "hydra.sweep.dir=s").out
    rows = json.loads(Path("s/results.json").read_text())["rows"]
    assert [row["parity"] for row in rows] == ["reduced_precision"] * 4 + ["mismatch"] * 2
    wanted = ["itself in fp32"] * 2 + ["+model.kernel=stock"] * 4
    assert [row["compared_with"] for row in rows] == wanted
    for text in (out, Path("s/results.md").read_text(), Path("s/report.html").read_text()):
        assert "itself in fp32" in text


def test_a_kernel_that_has_no_fp32_is_held_against_a_row_that_has(sweep):
    words = "model._target_=zoo_kernels.HalfOnly", "precision=amp"
    rows = sweep(*MODEL, *words, "+model.kernel=einsum,stock,backward,swapped").rows
    passed = ["reduced_precision"] * 2
    assert [row.parity for row in rows] == ["unchecked", *passed, "mismatch"]
    assert "only fp16 and bf16" in rows[0].parity_reason
    assert rows[2].compared_with == rows[3].compared_with == "+model.kernel=stock"


@pytest.mark.slow
def test_a_kernel_that_a_variable_selects_is_held_against_the_first(sweep):
    words = "model._target_=zoo_kernels.by_variable", "+environ.KERNEL=stock,swapped"
    assert verdicts(sweep(*MODEL, *words)) == ["equivalent", "mismatch"]


def test_rows_that_differ_in_a_variable_are_peers():
    environs = {}, {"KERNEL": "fused"}
    first, second = (resolve(Config(environ=each), without_gpus()) for each in environs)
    (peer,) = Peers([("first", first), ("second", second)]).before(second)
    assert (peer.name, peer.keys) == ("first", ["environ.KERNEL"])


@pytest.mark.slow
def test_a_key_that_is_meant_to_change_the_mathematics_can_be_named(sweep):
    grid = *MODEL, "+model.temperature=1,2", "+model.kernel=stock,wrong_sign"
    remedy = "sweep.changes_mathematics=[model.temperature]"
    warmer = sweep(*grid).rows[2]
    assert warmer.parity == "mismatch" and remedy in warmer.parity_reason
    summary = sweep(*grid, remedy)
    assert verdicts(summary) == ["equivalent", "mismatch"] * 2
    assert summary.rows[3].compared_with == "+model.temperature=2 +model.kernel=stock"
    with pytest.raises(UsageError, match=r"Did you mean model\.temperature"):
        sweep(*grid, "sweep.changes_mathematics=[model.temprature]")


@pytest.mark.slow
def test_another_rate_of_dropout_is_another_algorithm(sweep):
    summary = sweep(*MODEL, "+model.dropout=0.1,0.25")
    assert verdicts(summary) == ["equivalent", "different_algorithm"]
    assert "dropout is 0.25, and that of +model.dropout=0.1 is 0.1" in summary.rows[1].parity_reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("axis", "start"),
    [("+model.hidden=32,8", "other weights"), ("+data.count=100,99", "other batches")],
)
def test_rows_that_start_unlike_are_not_compared_and_say_so(sweep, axis, start):
    first, second = sweep(*MODEL, axis).rows
    assert (second.parity, second.compared_with) == ("equivalent", "itself in fp32")
    assert f"It was not compared with {first.label}, which starts from {start}." in second.notes


@pytest.mark.slow
def test_the_first_row_of_each_size_is_the_one_to_match(sweep):
    summary = sweep(*MODEL, "+model.hidden=32,8", "+model.kernel=stock,swapped")
    assert verdicts(summary) == ["equivalent", "mismatch"] * 2
    assert summary.rows[3].compared_with == summary.rows[2].label


@pytest.mark.slow
def test_a_relu_that_a_last_bit_tips_over_is_no_fault(sweep):
    edge = "model._target_=zoo_kernels.OnTheEdge", "dataloader.shuffle=false"
    row = sweep(*MODEL, *edge, "+model.nudge=-1e-9,1e-9").rows[1]
    assert row.parity == "equivalent" and "on batches 3 and 4" in row.parity_reason


@pytest.mark.slow
def test_a_commit_that_changes_the_result_is_a_regression(command):
    def run(folder, edit, *more):
        Path("edit").write_text(edit)
        words = *MODEL, "model._target_=zoo_kernels.Edited", "precision=fp32,amp", *more
        command("-m", *words, f"hydra.sweep.dir={folder}")
        outcome = command("mode=report", f"path={folder}", "report.against=before")
        return outcome.status, Path(folder, "report.html").read_text()

    run("before", "stock 1")
    status, page = run("tripled", "stock 3")
    assert status == 1 and page.count("It computes something else. The gradient of ") == 2
    assert run("rewritten", "renamed_norm 1")[1].count("It computes the same.") == 2
    assert "it starts from other weights" in run("seeded", "stock 3", "seed=1")[1]
    next(Path("before").glob("*fp32*/snapshot.json")).write_text('{"format_version": 1}')
    damaged = command("mode=report", "path=tripled", "report.against=before")
    assert damaged.status == 2 and "snapshot.json is damaged" in damaged.err


def test_a_snapshot_of_format_1_still_matches_its_model(sweep, tmp_path):
    sweep(*MODEL, "dataloader.shuffle=false", "+model.hidden=40")
    now = load_snapshot(next(tmp_path.glob("sweep/*/snapshot.json")).parent)
    stored = load_snapshot(ROOT / "tests/fixtures/snapshot-v1")
    assert other_start(now, stored) is None and judge([now], stored).fault is None


def test_a_sweep_without_snapshots_resumes_with_nothing_redone(command):
    grid = "-m", *MODEL, "+model.kernel=stock,einsum", "hydra.sweep.dir=s"
    command(*grid)
    shutil.copytree("s", "now")
    for file in Path("s").glob("*/parity.json"):
        stored = json.loads(file.read_text())
        kept = "format_version verdict reason gradient_error weight_change_error tolerance"
        file.write_text(json.dumps({name: stored[name] for name in kept.split()}))
        file.with_name("snapshot.json").unlink()
    before = {file: file.read_bytes() for file in Path("s").glob("*/**/*.json")}
    status, out, _ = command(*grid)
    assert status == 0 and "checked +model.kernel=einsum only against itself" in out
    assert {file: file.read_bytes() for file in Path("s").glob("*/**/*.json")} == before
    command("mode=report", "path=now", "report.against=s")
    assert "Results not compared: no snapshot before." in Path("now/report.html").read_text()


@pytest.mark.parametrize("deaths", cases(["3", "5", "6"], lambda deaths: deaths == "3"))
def test_one_killed_process_costs_no_verdict(sweep, deaths):
    Path("deaths").write_text(deaths)  # two trials, then a reference and a setting for each row
    summary = sweep(*MODEL, "model._target_=zoo_kernels.Killed", "+model.kernel=stock,swapped")
    assert verdicts(summary) == ["equivalent", "mismatch"]
    assert Path("builds").stat().st_size == 7


@pytest.mark.slow
def test_a_check_that_is_killed_twice_is_left_for_a_resumed_sweep(sweep, tmp_path):
    Path("deaths").write_text("3 4")
    summary = sweep(*MODEL, "model._target_=zoo_kernels.Killed", "+model.kernel=stock,swapped")
    assert verdicts(summary) == ["unchecked", "mismatch"]
    assert summary.conclusion.startswith("Only one configuration can be recommended (unchecked")
    stored = (json.loads(f.read_text()) for f in sorted(tmp_path.glob("sweep/*/parity.json")))
    assert [each["retry"] for each in stored] == [True, False]


@pytest.mark.slow
def test_the_error_that_a_mismatch_names_is_the_one_of_a_plain_backward_pass(sweep):

    def gradients(kernel):
        torch.manual_seed(0)
        model, (x, y) = zoo_kernels.Model(kernel), zoo.points()[0][:16]
        torch.nn.functional.cross_entropy(model(x), y).backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    right, wrong = gradients("stock"), gradients("missing_term")
    errors = {name: float((wrong[name] - g).norm() / g.norm()) for name, g in right.items()}
    worst = max(errors, key=errors.get)
    whole = [torch.cat([g.flatten() for g in each.values()]) for each in (right, wrong)]
    row = sweep(*MODEL, "dataloader.shuffle=false", "+model.kernel=stock,missing_term").rows[1]
    assert row.parity_error == approx(float(torch.dist(*whole) / whole[0].norm()), rel=0.03)
    assert f"The gradient of {worst} is off by {errors[worst]:.0%}." in row.parity_reason
