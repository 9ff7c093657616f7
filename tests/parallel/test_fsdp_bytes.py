"""What FSDP sends, against formulas, and that sending less trains the same."""

import pytest
from pytest import approx
from support import TINY_GPT, cases, some
from torch import nn

from trainspeed.parallel.fsdp_dtypes import cast_units

RUN = *TINY_GPT, "train.steps=5", "measure.warmup=3", "measure.mfu=false", "train.export=false"
RUN += "optimizer=sgd", "optimizer.lr=0.5", "model.vocab_size=256"


def sent(record):
    return record.ranks[0]["bytes_sent_per_step"]


@pytest.fixture(scope="module")
def ddp(runner, tmp_path_factory):
    return runner.run(*RUN, "parallel=ddp", "precision=amp", folder=tmp_path_factory.mktemp("ddp"))


FIRST_BLOCK = 12 * 32 * 32 + 13 * 32
"""Of two blocks only the first is gathered again for the backward pass."""


@pytest.mark.parametrize(
    ("more", "reductions", "parts"),
    some(
        [
            ("", 1, 1),
            ("train.grad_accum=2", 1, 2),
            ("train.grad_accum=2 parallel.no_sync=false", 2, 2),
        ]
    ),
)
def test_amp_gathers_16_bits_and_reduces_once_a_step(train, ddp, more, reductions, parts):
    record = train(*RUN, "parallel=fsdp", "precision=amp", *more.split())
    weights = record.facts["parameters"]
    wanted = (reductions * (2 + 4) * weights + parts * 2 * FIRST_BLOCK) / 2
    assert sent(record) == approx(wanted, rel=0.03)
    assert record.losses == approx(ddp.losses, rel=2**-8)


@pytest.mark.parametrize("name", cases(["fsdp", "hsdp"], lambda name: name == "fsdp"))
def test_holding_gradients_back_changes_none(train, name):
    words = *RUN, f"parallel={name}", "train.grad_accum=2"
    assert train(*words).losses == approx(train(*RUN).losses, rel=1e-5)


def test_a_unit_with_a_weight_that_autocast_would_not_round_stays_wide():
    plain, gated = (nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)) for _ in range(2))
    gated.frequency = nn.Parameter(nn.Linear(2, 2).bias)
    root = nn.Sequential(plain, gated, nn.Linear(2, 2))
    assert list(cast_units(root, [plain, gated])) == [plain, root]
