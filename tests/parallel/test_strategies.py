"""Every strategy against one process."""

import by_hand
import pytest
import torch
import zoo
from by_hand import SGD, net
from pytest import approx
from safetensors.torch import load_file
from support import TINY_GPT, cases, falls, some
from torch.distributed.fsdp import FSDPModule

from trainspeed.parallel.parameter_server import Server

EXACT = [
    "parallel=zero1",
    "parallel=fsdp",
    "parallel=hsdp",
    "parallel=tp",
    "parallel=pp",
    "parallel=pp parallel.schedule=gpipe",
    *(f"parallel=deepspeed parallel.zero_stage={stage}" for stage in (1, 2, 3)),
    "parallel=fsdp parallel.tensor=2",
    "parallel=pp parallel.replicate=2",
]
PARAMETERS = sum(weight.numel() for weight in zoo.Net().parameters())


@pytest.mark.parametrize("clip", cases([None, 1], bool), ids=["plain", "accumulated"])
@pytest.mark.parametrize("layout", some(EXACT))
def test_a_strategy_trains_evaluates_and_exports_as_one_process(train, tmp_path, layout, clip):
    model, losses, norms = by_hand.loop(clip=clip or 1e9)
    more = [f"train.clip={clip}", "train.grad_accum=2"] if clip else []
    record = train(*net("Splittable", *SGD, *layout.split(), "train.eval_every=20", *more))
    assert record.losses == approx(losses, abs=1e-5)
    assert record.grad_norms == approx(norms, abs=1e-5)
    assert record.metrics.val_loss == approx(by_hand.validation_loss(model), abs=1e-5)
    assert record.metrics.val_samples == 23
    assert record.metrics.flops_per_sample == 6 * (4 * 16 * 32 + 16 * 4) - 2 * 16 * 32
    exported = load_file(tmp_path / "run-1/model.safetensors")
    torch.testing.assert_close(exported, model.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("gpt", "parallel=pp parallel.tensor=2 train.activation_checkpointing=true"),
        ("palm", "parallel=tp"),
        ("switch", "parallel=pp"),
        ("switch", "parallel=ep train.grad_accum=2"),
        ("switch", "parallel=ep parallel.replicate=2"),
    ],
)
@pytest.mark.slow
def test_a_split_decoder_with_tied_embeddings_gives_one_processs_numbers(train, model, layout):
    common = [f"model={model}", *TINY_GPT, *SGD, "train.steps=20", "train.clip=1"]
    common += ["train.eval_every=20", "train.eval_samples=21", "measure.mfu=false"]
    common += ["model.capacity_factor=4"] * (model == "switch")
    one, split = train(*common), train(*common, *layout.split())
    assert split.losses == approx(one.losses, abs=1e-4)
    assert split.grad_norms == approx(one.grad_norms, rel=5e-4)  # 20 steps add up their roundings
    assert split.metrics.val_loss == approx(one.metrics.val_loss, abs=1e-4)
    assert split.metrics.tokens_per_s == approx(16 * split.metrics.samples_per_s)
    assert split.statistics == one.statistics


def test_dropped_tokens_are_counted_over_all_ranks(train):
    common = ["model=switch", *TINY_GPT, "train.steps=2", "train.eval_every=1", "optimizer.lr=0"]
    common += ["train.eval_samples=4", "measure.mfu=false"]
    one, two = (train(*common, f"parallel={name}").statistics for name in ("single", "ddp"))
    assert two == approx(one) and one["dropped_token_fraction"] > 0


@pytest.mark.parametrize("parallel", some(["ddp", "zero1", "fsdp", "deepspeed"]))
def test_unused_frozen_and_scalar_parameters_train_as_in_one_process(train, parallel):
    losses = by_hand.loop(lambda: zoo.Net(spare=True), steps=4)[1]
    record = train(*net("Net", *SGD, f"parallel={parallel}", steps=4, spare=True))
    assert record.losses == approx(losses, abs=1e-5)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_synchronised_batch_norm_is_that_of_one_process(train, parallel):
    model, losses, _ = by_hand.loop(lambda: zoo.Net(norm=True), steps=8)
    more = f"parallel={parallel}", "parallel.sync_batch_norm=true", "train.eval_every=8"
    record = train(*net("Net", *SGD, *more, steps=8, norm=True))
    assert record.losses == approx(losses, abs=1e-5)
    assert record.metrics.val_loss == approx(by_hand.validation_loss(model), abs=1e-5)


@pytest.mark.parametrize("parallel", ["zero1", "fsdp", "tp", "pp"])
@pytest.mark.slow
def test_a_compiled_strategy_gives_one_processs_losses(train, parallel):
    more = f"parallel={parallel}", "compile=inductor", "compile.per_block=true"
    record = train(*net("Splittable", *SGD, *more, steps=4))
    assert record.losses == approx(by_hand.loop(steps=4)[1], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "parallel=local_sgd",
        "parallel=async_ps",
        *(f"parallel=ddp parallel.compress={hook}" for hook in ("fp16", "bf16", "powersgd")),
    ],
)
def test_looser_communication_converges_on_real_text(train, layout):
    # The order in which gradients reach the server varies. At this rate that moves the final loss
    # by about 0.02; at 0.01 it moves it by 0.1.
    common = [*TINY_GPT, "train.steps=120", "optimizer.lr=0.002", "train.eval_every=120"]
    common += ["train.eval_samples=128", "measure.mfu=false"]
    one, loose = train(*common), train(*common, *layout.split())
    assert falls(loose.losses) and loose.losses != one.losses
    assert loose.metrics.val_loss < min(one.metrics.val_loss + 0.2, one.losses[0] - 2)


def test_local_sgd_that_averages_in_every_step_is_one_process(train):
    record = train(*net("Net", *SGD, "parallel=local_sgd", "parallel.local_steps=1"))
    assert record.losses == approx(by_hand.loop()[1], abs=1e-5)
    assert set(record.grad_norms) == {None}


def test_the_parameter_server_applies_each_gradient_as_it_comes():
    weights = torch.ones(1)
    weights.grad = torch.zeros(1)
    server = Server(torch.optim.SGD([weights], lr=0), weights, weights.grad, workers=2, bound=2)
    held, after = [1.0, 1.0], []
    for worker in (0, 0, 1, 0, 1, 1):  # the loss is w²/2, so a gradient is the weight that was held
        held[worker] = float(server.exchange(worker, torch.tensor([0.5, 1, held[worker]])))
        after.append(held[worker])
    assert after == [3 / 4, 9 / 16, 5 / 16, 11 / 64, 3 / 32, 9 / 128]
    assert server.statistics() == {"mean_staleness": 4 / 6, "max_staleness": 2, "max_lead": 2}


@pytest.mark.parametrize("bound", [0, 3])
def test_the_parameter_server_keeps_its_bound_on_staleness(train, bound):
    more = "parallel=async_ps", f"parallel.staleness={bound}"
    statistics = train(*net("Sleeper", *more, seconds=0.01)).statistics  # rank 1 is slower
    assert statistics["max_lead"] == bound
    assert 0 < statistics["mean_staleness"] <= statistics["max_staleness"] <= 2 * bound + 1


@pytest.mark.parametrize("ranks", [2, 4])
def test_fsdp_holds_a_share_of_the_state_on_each_rank(train, ranks):
    def held(*layout):
        record = train(*TINY_GPT, "train.steps=2", "measure.mfu=false", *layout)
        return [
            [r[f"{k}_mb"] for k in ("parameters", "gradients", "optimizer")] for r in record.ranks
        ]

    [whole] = held()
    assert whole == approx([33440 * 4 / 2**20 * factor for factor in (1, 1, 2)], rel=0.01)
    for rank in held("parallel=fsdp", f"parallel.nproc={ranks}"):
        assert rank == approx([size / ranks for size in whole], rel=0.02)


def test_a_model_built_on_the_meta_device_is_initialised_as_usual(train, tmp_path):
    more = "parallel=fsdp", "parallel.meta_init=true", "optimizer.lr=0", "train.steps=1"
    train(*TINY_GPT, *more)
    weights = load_file(tmp_path / "run-1/model.safetensors")
    first, second = weights["tokens.weight"].chunk(2)
    assert float(first.std()) == approx(0.02, rel=0.1) and not first.equal(second)
    assert float(weights["blocks.0.mlp.out.weight"].std()) == approx(0.01, rel=0.1)
    assert weights["head.weight"].equal(weights["tokens.weight"])
    assert weights["norm.weight"].eq(1).all()


@pytest.mark.parametrize(
    ("layout", "numbers"),
    some(
        [
            ("parallel=ddp train.grad_accum=4 parallel.find_unused=false", 2 * PARAMETERS),
            ("parallel=ddp parallel.compress=bf16 parallel.find_unused=false", PARAMETERS),
            ("parallel=zero1 parallel.find_unused=false", 3 * PARAMETERS),
            ("parallel=fsdp parallel.reshard=false", 2 * PARAMETERS),
            ("parallel=local_sgd", 2 * PARAMETERS / 4),
            ("parallel=async_ps", 2 * PARAMETERS),
            ("parallel=pp", 2 * 16 * 16),
            ("parallel=tp", 3 * 2 * 16 * 16),
        ],
        3,
    ),
)
def test_the_bytes_sent_follow_the_formula_of_a_ring(train, layout, numbers):
    more = *layout.split(), "measure.warmup=6", "measure.grad_norm=false"
    metrics = train(*net("Splittable", *more, steps=8)).metrics
    assert metrics.bytes_sent_per_step == approx(4 * numbers, rel=0.01)


def test_a_fixed_batch_per_rank_grows_with_the_ranks(train):
    more = "train.batch_per_rank=4", "parallel=ddp", "parallel.nproc=4"
    record = train(*net("Net", *SGD, *more, "train.batch_size=1", steps=3))
    assert record.losses == approx(by_hand.loop(steps=3)[1], abs=1e-5)


@pytest.mark.skipif(
    not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="needs a newer torch"
)
def test_fsdp_takes_nested_lists_and_a_weight_that_only_some_ranks_use(train):
    losses = by_hand.loop(zoo.Nested, lambda weights: torch.optim.SGD(weights, lr=0.1))[1]
    record = train(*net("Nested", "optimizer=sgd", "optimizer.lr=0.1", "parallel=fsdp"))
    assert record.losses == approx(losses, abs=1e-5)
