"""Every engine and precision trains an unusual model as a plain loop does, or refuses it."""

import shutil
from pathlib import Path

import pytest
import torch
import zoo_oddities as zoo
import zoo_traits
from pytest import approx
from safetensors.torch import load_file
from support import cases, own, some
from trait_runs import ACCUMULATE, RUN, command_for, exported

from trainspeed import UsageError

BF16 = 0.02


def words(model, more="", data="rows", **arguments):
    chosen = own(model, data, "zoo_oddities", **arguments)
    return [*chosen, *RUN.split(), *more.split()]


@pytest.fixture
def check(train):
    def run(model, more, data="rows", loss=None, tolerance=1e-4, **options):
        more += f" train.loss=zoo_oddities.{loss}" * bool(loss)
        arguments = {f"model__{key}": value for key, value in options.items()}
        record = train(*words(model, more, data, **arguments), folder="run")
        function = getattr(zoo, loss) if loss else torch.nn.CrossEntropyLoss
        function = function() if isinstance(function, type) else function
        net = getattr(zoo, model)(**options)
        losses, state = zoo.plain_loop(net, getattr(zoo, data), function)
        assert record.losses == approx(losses, rel=tolerance)
        found = {name: t.to(state[name].dtype) for name, t in exported(Path("run")).items()}
        torch.testing.assert_close(found, dict(state), atol=tolerance, rtol=tolerance)
        return record

    return run


ENGINES = [
    "parallel=pp",
    "parallel=pp parallel.schedule=gpipe train.grad_accum=2",
    "parallel=tp train.grad_accum=2",
    "parallel=deepspeed train.grad_accum=2",
    "parallel=deepspeed parallel.zero_stage=3",
    "parallel=zero1",
    "parallel=hsdp parallel.nproc=4",
    "parallel=ddp compile=script",
    "parallel=ddp compile=inductor",
    "train.grad_accum=2 compile=inductor compile.fullgraph=true",
]


@pytest.mark.parametrize(
    ("engine", "loss"),
    cases(
        ((e, loss) for e in ENGINES for loss in ("Weighted", "weighted_and_plain", "summed")),
        lambda engine, loss: (
            engine == "parallel=pp" or (loss == "Weighted" and engine in ENGINES[2:4])
        ),
    ),
)
def test_every_engine_gives_the_whole_batchs_loss(check, engine, loss):
    check("Stack", engine, loss=loss)


@pytest.mark.slow
def test_a_loss_inside_a_compiled_model_is_split_rightly(train):
    layout = f"{ACCUMULATE} compile=inductor"
    record = train(*command_for([], "ClassWeights", layout, inside=True))
    assert record.losses == approx(zoo_traits.plain_loop([], "ClassWeights", 1, 2)[0], rel=1e-4)


def test_local_sgd_weighs_ranks_by_their_targets(check):
    check("Stack", "parallel=local_sgd parallel.local_steps=1", data="gappy")


def test_a_parameter_server_weighs_them_too(train):
    more = "parallel=async_ps parallel.staleness=0 train.steps=1 train.eval_every=null"
    more += " optimizer.momentum=0 optimizer.weight_decay=0 optimizer.lr=0.001"
    train(*words("Stack", more, "gappy"), folder="run")
    net, (x, y) = zoo.Stack(), zoo.gappy()[0][:8]
    torch.nn.functional.cross_entropy(net(x), y).backward()
    moved = net[2][0].weight - load_file("run/model.safetensors")["2.0.weight"]
    torch.testing.assert_close(moved / 0.001, net[2][0].weight.grad, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    "engine",
    some(
        [
            "ddp",
            "zero1",
            "fsdp",
            "pp",
            "tp",
            "deepspeed",
            "local_sgd parallel.local_steps=1",
            "async_ps",
        ]
    ),
)
def test_a_weight_that_is_never_used_does_not_decay(train, engine):
    train(*words("WithSpare", f"parallel={engine}"), folder="run")
    assert load_file("run/model.safetensors")["2.0.spare"].unique().tolist() == [1]


@pytest.mark.parametrize("model", ["with_hook", "bounded"])
@pytest.mark.parametrize("layout", some(["", "parallel=fsdp", "parallel=zero1"]))
def test_master_weights_keep_hooks_and_constraints(check, model, layout):
    check(model, f"precision=bf16_master {layout}", tolerance=BF16)


@pytest.mark.parametrize("layout", ["parallel=deepspeed", "parallel=pp", "precision=amp_fp16"])
def test_a_hook_sees_the_whole_unscaled_gradient(check, layout):
    check("with_hook", f"{layout} precision.loss_scale=128", tolerance=2e-3)


def test_zero1_shares_the_updates_of_master_weights(train):
    zero1, ddp = (
        train(*words("Stack", f"precision=bf16_master parallel={name}"))
        for name in ("zero1", "ddp")
    )
    assert zero1.losses == approx(ddp.losses, rel=1e-5)


@pytest.mark.parametrize(
    "layout",
    some(
        [
            "precision=bf16",
            "precision=bf16_master",
            "precision=bf16_master parallel=fsdp",
            "precision=bf16_master parallel=deepspeed",
        ]
    ),
)
def test_frequencies_keep_their_digits_beside_narrow_weights(check, layout):
    check("Rotary", layout, data="times", tolerance=BF16)


@pytest.mark.parametrize("model", ["partly_frozen", "frozen_and_loaded"])
def test_a_frozen_norm_stays_frozen_and_the_rest_trains(train, model):
    record = train(*words(model), folder="run")
    losses, state = zoo.plain_loop(zoo.partly_frozen())
    assert record.losses == approx(losses, rel=1e-5)
    torch.testing.assert_close(load_file("run/model.safetensors"), dict(state))


@pytest.mark.parametrize("engine", some(["ddp", "fsdp", "deepspeed"], 3))
def test_batch_norm_over_few_samples_is_taken_over_all_ranks(check, engine):
    assert check("with_norm", f"parallel={engine}").facts["sync_batch_norm"] is True


@pytest.mark.slow
@pytest.mark.parametrize("sync", ["auto", "false"])
def test_deepspeed_takes_batch_norm_with_master_weights(train, sync):
    more = f"precision=bf16_master parallel.sync_batch_norm={sync}"
    deepspeed, ddp = (
        train(*words("with_norm", f"{more} parallel={e}")) for e in ("deepspeed", "ddp")
    )
    assert deepspeed.losses == approx(ddp.losses, rel=BF16)


def test_batch_norm_over_a_small_micro_batch_is_pointed_out(train):
    assert "BatchNorm sees 4 of the 8" in " ".join(train(*words("with_norm", ACCUMULATE)).notes)


@pytest.mark.parametrize(
    ("layout", "tolerance"),
    [("parallel=ddp", 1e-4), ("parallel=fsdp", 1e-4), ("precision=bf16_master", BF16)],
)
def test_a_sparse_embedding_trains(train, layout, tolerance):
    plain = "optimizer.weight_decay=0 optimizer.momentum=0"
    sparse = train(*words("Table", f"{layout} {plain}", "ids", model__sparse=True))
    assert sparse.losses == approx(train(*words("Table", plain, "ids")).losses, rel=tolerance)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (words("Table", "parallel=ddp", "ids", model__max_norm=1), "table.weight by the batch"),
        (words("Complex", "precision=amp_fp16"), "filter is complex"),
        (words("Routed", "parallel=deepspeed"), "other parameters for other samples"),
        (words("bounded", "parallel=deepspeed"), "0.1.weight in place"),
        (words("Stack", data="doubles"), "samples hold float64"),
        (words("Grows", "parallel=ddp"), "creates the parameter gain"),
    ],
    ids=["max_norm", "complex", "routed", "in place", "float64", "late parameter"],
)
def test_what_cannot_be_trained_rightly_is_refused(train, command, cause):
    with pytest.raises(UsageError, match=cause):
        train(*command)


def test_a_packed_sequence_is_one_input(train):
    record = train(*words("Reader", "dataloader.collate_fn=zoo_oddities.packed"))
    first = zoo.packed([zoo.rows()[0][row] for row in range(8)])
    assert record.losses[0] == approx(zoo.Reader()(first).item())


def test_a_model_may_set_torchs_new_tf32_flags(check):
    check("new_tf32_flags", "")


def test_a_count_of_flops_that_fails_costs_only_the_mfu(check):
    record = check("ShyOfCounting", "")
    assert record.metrics.mfu is None and "takes no dispatch mode" in " ".join(record.notes)


def test_counting_a_forward_pass_keeps_no_activations(train):
    record = train(*words("NeedsNoGraph", "train.forward_only=true train.eval_every=null"))
    assert record.metrics.flops_per_sample == 2 * (6 * 6 + 6 * 6 + 6 * 3)


@pytest.mark.parametrize("layout", some(["", "parallel=fsdp"]))
def test_all_state_survives_a_resume(train, layout):
    command = command_for(["cache", "extra_state", "sparse_buffer", "spectral"], "void", layout)
    whole = train(*command, "train.checkpoint_every=2", folder="whole")
    shutil.copytree("whole/checkpoints/step-000000002", "cut/checkpoints/step-000000002")
    resumed = train("train.resume=cut", folder="resumed")
    assert resumed.losses[-2:] == approx(whole.losses[-2:], rel=1e-6)
    assert resumed.metrics.val_loss == approx(whole.metrics.val_loss, rel=1e-6)
    torch.testing.assert_close(exported(Path("resumed")), exported(Path("whole")))


def test_all_state_survives_an_export(train):
    command = command_for(["cache", "extra_state", "sparse_buffer"], "void", "")
    trained = train(*command, folder="run")
    more = "train.weights=run/model.safetensors", "train.forward_only=true"
    assert train(*command, *more).metrics.val_loss == approx(trained.metrics.val_loss, rel=1e-6)
