"""The chunked loss has the plain one's value and gradients, without ever holding the logits."""

from pathlib import Path

import pytest
import torch
from pytest import approx
from support import TINY_GPT, cases
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode
from zoo_language import saved

from trainspeed import UsageError, load_run
from trainspeed.config.schema import Config
from trainspeed.parity.reference import reference_config
from trainspeed.trainer.loss.chunked import Chunking

RUN = "optimizer=sgd optimizer.lr=0.5 train.steps=3 train.batch_size=8 measure.grad_norm=true"
RUN += " train.eval_every=3 train.eval_samples=12 train.export=false"


def drawn(rows=70):
    draws = torch.Generator().manual_seed(0)
    shapes = (rows, 8), (50, 8), (50,)
    tensors = [torch.randn(shape, generator=draws).requires_grad_() for shape in shapes]
    targets = torch.randint(50, (rows,), generator=draws)
    targets[::3] = -100
    return tensors, targets


@pytest.mark.parametrize("cap", [None, 3.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_value_and_gradients_are_those_of_the_whole_logits(cap, dtype):
    tensors, targets = drawn()
    logits = F.linear(*tensors)
    logits = cap * (logits / cap).tanh() if cap else logits
    wanted = F.cross_entropy(logits, targets, reduction="sum")
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        found = Chunking(cap).loss(*tensors, targets)
    tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
    assert found.item() == approx(wanted.item(), rel=tolerance)
    gradients = (torch.autograd.grad(0.3 * loss, tensors) for loss in (found, wanted))
    for one, other in zip(*gradients, strict=True):
        assert (one - other).norm() < tolerance * other.norm()


@pytest.mark.gpu
def test_on_a_gpu_an_odd_vocabulary_is_padded_to_no_effect():
    tensors, targets = drawn()
    wanted = F.cross_entropy(F.linear(*tensors), targets, reduction="sum")
    with torch.autocast("cuda", torch.float16), FlopCounterMode(display=False) as counter:
        found = Chunking().loss(*(each.cuda() for each in (*tensors, targets)))
    assert counter.get_total_flops() == 2 * 70 * 64 * (3 * 8 + 1)
    assert found.item() == approx(wanted.item(), rel=2e-3)
    for one, other in zip(*(torch.autograd.grad(x, tensors) for x in (found, wanted)), strict=True):
        assert (one - other).norm() < 2e-3 * other.norm()


def test_fp16_does_not_overflow_on_many_equal_rows():
    hidden, weight = torch.full((16384, 4), 40.0), torch.zeros(3, 4, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        Chunking().loss(hidden, weight, None, torch.zeros(16384, dtype=torch.long)).backward()
    assert weight.grad[0, 0].item() == approx(-16384 * 40 * 2 / 3, rel=2e-3)


def test_no_rows_give_zero():
    tensors, targets = drawn(0)
    loss = Chunking().loss(*tensors, targets)
    assert loss == 0 and not torch.autograd.grad(loss, tensors[1])[0].any()


@pytest.fixture
def compare(train):
    def run(model, layout="", tolerance=1e-4):
        words = *RUN.split(), *model.split()
        plain = train(*words, "train.chunked_loss=false")
        chunked = train(*words, "train.chunked_loss=true", *layout.split())
        assert (plain.facts["chunked_loss"], chunked.facts["chunked_loss"]) == (False, True)
        assert chunked.losses == approx(plain.losses, rel=tolerance)
        assert chunked.grad_norms == approx(plain.grad_norms, rel=5 * tolerance)
        assert chunked.metrics.val_loss == approx(plain.metrics.val_loss, rel=tolerance)
        assert chunked.metrics.val_accuracy == approx(plain.metrics.val_accuracy, abs=tolerance)
        return plain, chunked

    return run


GPT = " ".join(TINY_GPT)
PADDED = f"{GPT} data=custom data._target_=zoo_language.answers model.vocab_size=40"
LAYOUTS = [
    (GPT, "parallel=tp", 1e-4),
    (f"model=switch {GPT}", "parallel=ep", 1e-4),
    (PADDED, "parallel=fsdp train.grad_accum=2", 1e-4),
    (PADDED, "parallel=tp", 1e-4),
    (PADDED, "parallel=deepspeed train.grad_accum=2", 1e-4),
    # At the others' rate this model diverges, which magnifies bf16's rounding.
    (f"model=palm {GPT} optimizer.lr=0.1", "parallel=ddp precision=bf16_master", 0.02),
    (GPT, "parallel=fsdp parallel.tensor=2 precision=amp", 0.02),
    (GPT, "precision=amp_fp16 precision.loss_scale=1024", 0.005),
    (PADDED, "parallel=ddp compile=inductor compile.fullgraph=true", 1e-4),
    (PADDED, "parallel=fsdp compile=inductor compile.per_block=true", 1e-4),
]


@pytest.mark.parametrize(
    ("model", "layout", "tolerance"), cases(LAYOUTS, lambda *case: case in LAYOUTS[:3])
)
def test_a_decoder_trains_alike(compare, model, layout, tolerance):
    compare(model, layout, tolerance)


def test_only_rows_with_a_label_are_computed(compare):
    plain, chunked = compare(f"{PADDED} dataloader.shuffle=false")  # batch 1 has all its labels
    saved = plain.metrics.flops_per_sample - chunked.metrics.flops_per_sample
    assert 0 < saved == approx(6 * 32 * 40 * (16 - 4))


TRANSFORMERS = [
    ("gemma2", "records", {"final_logit_softcapping": 2.0, "head_dim": 8}),
    ("mixtral", "records", {"router_aux_loss_coef": 0.5}),
    ("bert", "records", {}),
    ("llama", "answers", {}),
    ("cohere", "records", {"logit_scale": 0.25}),
    ("granite", "answers", {"logits_scaling": 4.0}),
]


@pytest.mark.parametrize(
    ("kind", "data", "settings"), cases(TRANSFORMERS, lambda *case: case in TRANSFORMERS[:3])
)
def test_a_model_of_transformers_trains_alike(compare, kind, data, settings):
    task = "masked" if kind == "bert" else "causal"
    compare(f"{saved(kind, **settings)} model.task={task} data._target_=zoo_language.{data}")


@pytest.mark.parametrize("task", cases(["masked", "seq2seq"], lambda task: task == "masked"))
def test_so_does_one_on_windows_of_text(compare, task):
    compare(f"model=hf model.task={task} model.context=16 model.dropout=0")


def test_a_model_that_changes_its_logits_in_another_way_keeps_them(train):
    """Llama has no cap, whatever its settings say."""
    model = saved("llama", final_logit_softcapping=50.0, vocab_size=2048, initializer_range=0.02)
    words = *model.split(), "data._target_=zoo_language.records", "train.steps=1"
    assert train(*words).facts["chunked_loss"] is False
    with pytest.raises(UsageError, match="does not give this model's own loss"):
        train(*words, "train.chunked_loss=true")


def test_auto_is_on_for_a_large_vocabulary_and_the_reference_is_not_chunked(sweep):
    summary = sweep(*TINY_GPT, "model.vocab_size=256,2048", "train.steps=3", "sweep.repeats=1")
    records = [load_run(Path("sweep", row.trials[0])) for row in summary.rows]
    assert [record.facts["chunked_loss"] for record in records] == [False, True]
    assert [row.parity for row in summary.rows] == ["equivalent"] * 2
    assert reference_config(Config(), 1).train.chunked_loss is False


@pytest.mark.parametrize("more", ["model=mlp", "parallel=pp", "train.loss=mse"])
def test_it_is_refused_where_it_is_asked_for_and_cannot_run(train, more):
    with pytest.raises(UsageError, match=r"train\.chunked_loss=auto"):
        train(more, "train.chunked_loss=true")
