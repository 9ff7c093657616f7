"""What mode=plan says of speed, batch, cost and remedies, against formulas and published runs."""

import json
from pathlib import Path

import pytest
from pytest import approx

from trainspeed import UsageError
from trainspeed.modes.plan.device_time import FAR, FITTED, NEAR

WIDTH, CONTEXT, LAYERS, VOCABULARY = 2048, 2048, 2, 32000
GPT = (
    *("data=synthetic", "precision=amp", "train.batch_size=4", "plan.max_ranks=2"),
    *(f"model.width={WIDTH}", f"model.context={CONTEXT}", f"model.layers={LAYERS}"),
    *("model.heads=16", f"model.vocab_size={VOCABULARY}", "plan.gpu=h100"),
)
TINY = ("model=mlp", "model.width=2048", "model.layers=1", "plan.gpu=h100", "plan.max_ranks=2")
LLAMA = (
    *("model=hf", "+model.model_type=llama", "data=synthetic", "+model.num_key_value_heads=8"),
    *("+model.vocab_size=128256", "+model.intermediate_size=14336", "model.context=8192"),
    "+model.max_position_embeddings=8192",
)


def row(forecast, strategy, ranks, gpu="h100"):
    (found,) = [r for r in forecast.rows if (r.strategy, r.ranks, r.gpu) == (strategy, ranks, gpu)]
    return found


@pytest.mark.slow
def test_a_job_on_two_kinds_of_gpu_has_its_time_hours_and_cost(command):
    job = "plan.gpu=[h100,l4]", "plan.price_per_hour=[4,0.1]", "plan.tokens=1e9"
    status, out, _ = command("mode=plan", *GPT, *job, "hydra.run.dir=plan")
    plan = json.loads(Path("plan/plan.json").read_text())
    one, tokens, shares = plan["rows"][0], 4 * CONTEXT, FITTED["H100"]

    assert status == 0
    matmuls = 6 * tokens * WIDTH * (12 * LAYERS * WIDTH + VOCABULARY)
    attention = 7 * tokens * LAYERS * WIDTH * CONTEXT  # seven products, of which half is masked
    assert one["matmul_ms"] == approx(1000 * matmuls / 989.4e12 / shares.matmul)
    assert one["attention_ms"] == approx(1000 * attention / 989.4e12 / shares.attention)
    assert one["step_ms"] == approx(
        one["matmul_ms"] + one["attention_ms"] + one["memory_traffic_ms"]
    )
    timed = [each for each in plan["rows"] if each["step_ms"]]
    for each in timed:
        price, spread = (4, NEAR) if each["gpu"] == "h100" else (0.1, FAR)
        assert each["tokens_per_s"] == approx(each["ranks"] * tokens / each["step_ms"] * 1000)
        assert each["hours"] == approx(1e9 / each["tokens_per_s"] / 3600)
        assert each["cost"] == approx(price * each["ranks"] * each["hours"])
        assert each["spread"] == spread
    assert plan["cheapest"] == min(timed, key=lambda each: each["cost"])
    assert plan["quickest"] == min(timed, key=lambda each: each["hours"])
    assert "× l4" in out.partition("The cheapest")[2] and "The quickest: 2 × h100" in out


def test_the_largest_batch_fits_and_one_more_does_not(runner):
    def planned(batch):
        words = "plan.memory_gb=0.1", "train.grad_accum=2", f"train.batch_size={batch}"
        return row(runner.plan(*TINY, *words), "fsdp", 2)

    first = planned(2)
    assert first.fits and not first.tight and first.largest_batch > 1000
    full = planned(first.largest_batch)
    assert full.fits and full.tight and full.largest_batch == approx(first.largest_batch, rel=0.01)
    assert not planned(full.largest_batch + 2).fits


@pytest.mark.slow
def test_the_largest_batch_follows_the_chunked_loss(runner):
    largest = row(runner.plan(*GPT), "ddp", 1).largest_batch
    fits = [
        row(runner.plan(*GPT, f"train.batch_size={largest + n}"), "ddp", 1).fits for n in (0, 1)
    ]
    assert fits == [True, False]
    assert row(runner.plan(*GPT, "train.chunked_loss=false"), "ddp", 1).largest_batch < largest / 2


def test_where_nothing_fits_only_remedies_that_apply_are_given(runner, command):
    small = "plan.memory_gb=0.0005", "precision=bf16", "train.batch_size=1"
    _, out, _ = command("mode=plan", *TINY, *small, "hydra.run.dir=plan")
    said = out.partition("Nothing is projected to fit")[2]
    assert "optimizer" in said and "plan.max_ranks above 2" in said
    assert not any(word in said for word in ("activation_checkpointing", "precision=", "batch"))

    crowded = *TINY, "plan.memory_gb=0.02", "train.batch_size=4096"
    first, *others = runner.plan(*crowded).remedies
    assert "precision=amp" in str(others) and "plan.max_ranks" not in str(others)
    assert any(each.fits for each in runner.plan(*crowded, first.split()[-1].rstrip(".")).rows)


def test_a_model_too_large_for_the_host_starts_on_the_meta_device(runner, train):
    words = "model=mlp", "plan.max_ranks=2", "plan.per_node=2"
    assert "meta_init" not in str(row(runner.plan(*words), "fsdp", 2, None).overrides)
    overrides = row(runner.plan(*words, "plan.host_memory_gb=1e-4"), "fsdp", 2, None).overrides
    record = train("model=mlp", "train.steps=2", *overrides)
    assert record.effective["parallel"]["meta_init"] and record.world_size == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "sizes", "more", "published"),
    [
        ("h100", (32, 4096, 32, 2048), ("train.batch_size=6",), 85144),
        ("a100-80gb", (12, 768, 12, 65536), ("train.batch_size=2", "train.grad_accum=2"), 162946),
    ],
)
def test_llm_foundrys_runs_are_met(runner, gpu, sizes, more, published):
    keys = zip(("layers", "width", "heads", "context"), sizes, strict=True)
    words = "data=synthetic", "model.vocab_size=50368", "precision=amp", "plan.max_ranks=8"
    forecast = runner.plan(*(f"model.{k}={v}" for k, v in keys), *words, *more, f"plan.gpu={gpu}")
    planned = row(forecast, "fsdp", 8, gpu)
    assert planned.fits and planned.tokens_per_s == approx(published, rel=0.15)


@pytest.mark.slow
def test_torchtitans_llama_is_met_and_compiling_gains(runner):
    pytest.importorskip("transformers")
    words = "train.batch_size=2", "train.activation_checkpointing=selective", "precision=amp"
    card = "plan.gpu=h100", "plan.memory_gb=95", "plan.max_ranks=8"
    rates = []
    for compiler, published in (("none", 5762), ("inductor", 6667)):
        forecast = runner.plan(*LLAMA, *words, *card, f"compile={compiler}")
        planned = row(forecast, "fsdp", 8)
        assert forecast.parameters == 8_030_261_248 and planned.fits
        rates.append(planned.tokens_per_s / 8)
        assert rates[-1] == approx(published, rel=0.2)
    assert rates[1] / rates[0] == approx(6667 / 5762, rel=0.1)


@pytest.fixture
def llama_folder(tmp_path):
    """It has no weights, so a plan that read them would fail."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 1}
    settings = transformers.LlamaConfig(vocab_size=256, dtype="bfloat16", **sizes, **heads)
    settings.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.mark.slow
def test_a_function_that_calls_from_pretrained_is_planned_from_the_config(runner, llama_folder):
    pytest.importorskip("peft")
    own = "model=custom", "model._target_=zoo_plan.lora_llama", f"+model.folder={llama_folder}"
    words = *own, "data=text", "plan.gpu=h100", "plan.max_ranks=1"
    full = runner.plan(*words, "+model.rank=0", "+model.dtype=float32")
    assert full.rows[0].state_mb * 2**20 == 16 * full.parameters
    adapted = runner.plan(*words)
    trained = adapted.parameters - full.parameters
    assert trained == 2 * 8 * (2 * 128 + 2 * 80 + 3 * 192)
    assert adapted.rows[0].state_mb * 2**20 == 2 * full.parameters + 16 * trained
    assert adapted.rows[0].tokens_per_s > 0
    with pytest.raises(UsageError, match="quantized"):
        runner.plan(*words, "+model.quantization_config.load_in_4bit=true")


@pytest.mark.slow
def test_a_mask_of_ones_costs_no_dense_mask(runner, llama_folder):
    def activations(masked):
        data = "data=custom", "data._target_=zoo_plan.Tokens", f"+data.masked={masked}"
        words = "model=hf", f"model.name={llama_folder}", "plan.gpu=h100", "plan.max_ranks=1"
        return runner.plan(*words, *data).rows[0].activations_mb

    assert activations(True) == approx(activations(False), rel=0.01)


MATRIX, PARAMETERS = 128 * 128, 64 * 128 + 128 * 128 + 128 * 10 + 2 * 128 + 10


@pytest.mark.parametrize(
    ("words", "numbers"),
    [
        ("optimizer=custom optimizer._target_=torch.optim.RMSprop train.ema=0.9", 2 * PARAMETERS),
        ("optimizer=sgd", 0),
    ],
)
def test_the_optimizers_state_and_the_moving_average_are_counted(runner, words, numbers):
    forecast = runner.plan("model=mlp", "plan.max_ranks=1", *words.split())
    assert forecast.parameters == PARAMETERS
    assert forecast.rows[0].optimizer_mb * 2**20 == 4 * numbers


@pytest.mark.slow
def test_muons_iteration_and_the_users_own_step_are_counted(runner):
    words = "plan.gpu=h100", "plan.max_ranks=1", "precision=amp"
    plain = runner.plan("model=mlp", *words).rows[0]
    twice = runner.plan("model=mlp", *words, "train.step=zoo_plan.two_passes").rows[0]
    assert twice.matmul_ms == approx(2 * plain.matmul_ms)

    adamw, muon = (runner.plan(*words, f"optimizer={name}").rows[0] for name in ("adamw", "muon"))
    assert (adamw.optimizer_mb - muon.optimizer_mb) * 2**20 == approx(4 * 4 * 12 * MATRIX)
    flops = 5 * 4 * (4 * 12 + 2 * 4) * 128**3  # five steps on four matrices in each of four blocks
    assert muon.matmul_ms - adamw.matmul_ms == approx(
        1000 * flops / 989.4e12 / FITTED["H100"].matmul
    )


@pytest.mark.slow
def test_a_lightning_module_is_planned_by_its_own_step_and_optimizer(runner, train):
    pytest.importorskip("lightning")
    words = "model=custom", "model._target_=zoo_lightning.Classifier", "train.batch_size=16"
    words += "data=custom", "data._target_=zoo_lightning.Points"
    forecast = runner.plan(*words, "plan.gpu=h100", "plan.max_ranks=1")
    assert forecast.rows[0].activations_mb, forecast.assumptions
    (rank,) = train(*words, "train.steps=3").ranks
    assert forecast.rows[0].optimizer_mb == approx(rank["optimizer_mb"], rel=0.05)
