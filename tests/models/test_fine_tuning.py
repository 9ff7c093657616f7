"""Whole fine-tuning runs, against a plain peft loop and against what the libraries load."""

import itertools
import json
from pathlib import Path

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file
from support import cases, own

from trainspeed.config.hydra.composer import Composer
from trainspeed.config.machine import Machine
from trainspeed.config.models import Gpt, Hf, Lora
from trainspeed.config.sources import Chat
from trainspeed.data import open_data
from trainspeed.errors import UsageError
from trainspeed.interfaces import Data
from trainspeed.models import build_model, wanted_inputs
from trainspeed.models.label_shift import refuse_wrong_shift
from trainspeed.modes.tune.search_space import Space
from trainspeed.trainer.frozen_base import frozen_base
from trainspeed.trainer.weight_files import save_weights

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
zoo = pytest.importorskip("zoo_chat")

Auto = transformers.AutoModelForCausalLM
LORA = ("model.lora.rank=4", "model.lora.alpha=8", "model.lora.targets=all-linear")
SGD = ("optimizer=sgd", "optimizer.lr=0.2", "optimizer.momentum=0", "optimizer.weight_decay=0")


def tuning(folder, *more, steps=3):
    data = f"data.path={zoo.write_pairs()}", "data.val_fraction=0"
    return ["model=hf", f"model.name={folder}", *data, *SGD, f"train.steps={steps}", *more]


def plain_loop(folder, steps=3):
    """The loss before each step, and after the last."""
    model = Auto.from_pretrained(folder)
    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    model = peft.get_peft_model(model, settings)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.2), []
    for _ in range(steps + 1):
        optimizer.zero_grad()
        losses.append(loss := zoo.plain_loss(model))
        loss.backward()
        optimizer.step()
    return [loss.item() for loss in losses]


@pytest.mark.slow
@pytest.mark.parametrize("batch", [2, 4])
def test_an_epochs_short_batch_is_shared_by_two_ranks(train, batch):
    words = tuning(zoo.save_model(), *LORA, "train.epochs=2", f"train.batch_size={batch}")
    words.remove("train.steps=3")
    rows = Path(zoo.write_pairs()).read_text().splitlines()
    Path("odd.jsonl").write_text("\n".join((rows * 5)[:5]))
    words += ["data.path=odd.jsonl", "measure.warmup=0"]
    alone, spread = train(*words), train(*words, "parallel=fsdp", "train.chunked_loss=true")
    assert spread.losses == approx(alone.losses, rel=2e-5)
    tokens = [each.metrics.tokens_per_s * each.metrics.window_s for each in (alone, spread)]
    assert tokens[0] == approx(tokens[1])


SETTINGS = [
    "",
    "data.pack=false train.grad_accum=2",
    "parallel=ddp parallel.nproc=2 train.grad_accum=2 train.chunked_loss=true",
    "parallel=fsdp parallel.nproc=2 train.activation_checkpointing=true train.chunked_loss=true",
    "parallel=fsdp parallel.nproc=2 data.pack=false",
    "parallel=zero1 parallel.nproc=2 dataloader=remote dataloader.remote_ranks=2",
    "train.activation_checkpointing=selective dataloader.num_workers=1",
    "dataloader.num_workers=1 dataloader.multiprocessing_context=spawn",
    "compile=inductor compile.fullgraph=true",
    "compile=inductor compile.per_block=true train.chunked_loss=true train.grad_accum=2",
]


@pytest.mark.parametrize(
    "words", cases(SETTINGS, lambda words: words in (SETTINGS[0], SETTINGS[3]))
)
def test_lora_follows_a_plain_peft_loop_and_its_adapter_loads_in_peft(train, words):
    folder = zoo.save_model()
    record, wanted = train(*tuning(folder, *LORA, *words.split())), plain_loop(folder)
    assert record.losses == approx(wanted[:-1], rel=2e-5) and wanted[-1] < wanted[0] - 0.1
    loaded = peft.PeftModel.from_pretrained(Auto.from_pretrained(folder), "run-1")
    assert zoo.plain_loss(loaded).item() == approx(wanted[-1], rel=2e-5)
    assert not Path("run-1/model.safetensors").exists()
    samples = [zoo.by_hand(pair)[1] for pair in zoo.pairs()]
    tokens, metrics = sum(each.numel() for each in samples), record.metrics
    assert metrics.tokens_per_s / metrics.samples_per_s == approx(tokens / 8)
    assert metrics.loss_token_fraction == approx(sum((s != -100).sum() for s in samples) / tokens)
    assert (metrics.padding_fraction > 0.1) == ("pack=false" in words) != record.facts["packed"]
    work = metrics.flops_per_sample * metrics.samples_per_s
    assert metrics.mfu == approx(work / metrics.peak_flops)


@pytest.mark.parametrize(
    "words",
    cases(
        [
            "precision=amp_bf16",
            "precision=amp_fp16 precision.loss_scale=256",
            "precision=bf16_master",
            "precision=amp_bf16 parallel=fsdp parallel.nproc=2 train.chunked_loss=true",
            "precision=bf16_master parallel=fsdp parallel.nproc=2",
        ],
        lambda words: words == "precision=amp_bf16",
    ),
)
def test_the_frozen_base_is_held_in_16_bits(train, words):
    folder = zoo.save_model(tie_word_embeddings=True)
    record = train(*tuning(folder, *LORA, *words.split()))
    assert record.losses == approx(plain_loop(folder)[:-1], rel=0.01)
    trained, held = record.facts["lora_parameters"], sum(r["parameters_mb"] for r in record.ranks)
    base = record.facts["parameters"] - trained
    assert held * 2**20 <= 2.02 * base + 4 * trained


def test_a_checkpoint_holds_the_adapters_alone_and_resumes_only_on_their_base(train):
    folder = zoo.save_model(vocab_size=20000)
    wanted = plain_loop(folder, 4)
    train(*tuning(folder, *LORA, "train.checkpoint_every=2", steps=2))
    size = sum(file.stat().st_size for file in Path("run-1/checkpoints").rglob("*.distcp"))
    assert size < Path(folder, "model.safetensors").stat().st_size / 30
    assert train("train.resume=run-1", "train.steps=4").losses == approx(wanted[:4], rel=2e-5)
    zoo.save_model(vocab_size=20000, seed=1)
    words = "train.resume=run-1", "train.steps=4", "train.allow_changed_data=true"
    with pytest.raises(UsageError, match="other frozen weights"):
        train(*words)


@pytest.mark.slow
def test_the_checkpoint_of_the_users_own_peft_model_is_as_small(train):
    folder = zoo.save_model(vocab_size=20000)
    model = own("with_adapters", "", "zoo_chat", model__name=folder)[:2]
    data = "data=chat", f"data.path={zoo.write_pairs()}", f"data.tokenizer={folder}"
    words = *model, f"+model.name={folder}", *data, "data.val_fraction=0", "train.batch_size=8"
    whole = train(*words, "train.steps=4", "train.checkpoint_every=2")
    assert whole.losses[0] == approx(zoo.plain_loss(Auto.from_pretrained(folder)).item(), rel=1e-5)
    first = min(Path("run-1/checkpoints").glob("step-*"))
    assert sum(file.stat().st_size for file in first.iterdir()) < 200_000
    assert train(f"train.resume={first}").losses == approx(whole.losses, rel=1e-6)


def test_a_frozen_weight_that_code_has_changed_goes_into_the_checkpoint():
    module = zoo.with_adapters(zoo.save_model())
    base = frozen_base(module)
    module.bfloat16().lm_head.weight.data.mul_(1.01)
    kept = base.without({f"model/{name}": t for name, t in module.state_dict().items()})
    assert [name for name in kept if "lora_" not in name] == [
        "model/base_model.model.lm_head.weight"
    ]
    assert len(kept) == 9


def built(folder, lora=Lora(), arguments=None, **keys):  # noqa: B008
    config = Hf(name=str(folder), context=512, lora=lora, arguments=arguments or {})
    data = open_data(Chat(path=zoo.write_pairs(), **keys), wanted_inputs(config), 0)
    return build_model(config, data, None)


@torch.no_grad()
def trained_and_saved(spec, folder):
    for weight in spec.module.parameters():
        weight += torch.randn_like(weight) / 10 * weight.requires_grad
    Path(folder).mkdir()
    weights = {name: tensor.clone() for name, tensor in spec.module.state_dict().items()}
    names = {name: name for name in weights}
    save_weights(weights, names, Path(folder, "model.safetensors"), {}, None, spec.export)


def assert_alike(one, other, ids):
    with torch.no_grad():
        found, wanted = (model.eval()(input_ids=ids).logits for model in (one, other))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("added", [(), ("<a>", "<b>")])
@pytest.mark.parametrize("way", ["full", "adapter", "merged"])
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": False}),
        ("gpt2", {}),
        pytest.param("mixtral", {"num_local_experts": 4}, marks=pytest.mark.slow),
    ],
)
def test_the_folder_loads_in_the_libraries_and_as_model_name(kind, settings, way, added):
    base = zoo.save_model(kind=kind, **settings)
    lora = Lora() if way == "full" else Lora(4, 8, merge=way == "merged")
    spec = built(base, lora, added_tokens=added)
    ids = torch.arange(250, 263 + len(added))[None]
    old = Auto.from_pretrained(base).eval()
    with torch.no_grad():
        before = spec.module.eval()(input_ids=ids[:, :13]).logits
        torch.testing.assert_close(before[..., :263], old(input_ids=ids[:, :13]).logits)
    trained_and_saved(spec, "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained("run")
    assert tokenizer.chat_template == zoo.TEMPLATES["marked"] and len(tokenizer) == 263 + len(added)
    if way == "adapter":
        assert_alike(peft.AutoPeftModelForCausalLM.from_pretrained("run"), spec.module, ids)
        assert max(map(torch.numel, load_file("run/adapter_model.safetensors").values())) < 500
        assert_alike(built("./run", Lora(4)).module, spec.module, ids)
    else:
        loaded, report = Auto.from_pretrained("run", output_loading_info=True)
        assert not any(report.values()) and loaded.config.use_cache
        assert_alike(loaded, spec.module, ids)
    again = built("./run").module
    assert_alike(again, spec.module, ids)
    assert all(weight.requires_grad for weight in again.parameters())


def test_adapters_on_a_changed_model_are_saved_merged():
    spec = built(zoo.save_model(), Lora(2), {"num_hidden_layers": 1, "vocab_size": 270})
    trained_and_saved(spec, "run")
    assert "saved merged" in spec.notes[0]
    assert_alike(Auto.from_pretrained("run"), spec.module, torch.arange(260, 270)[None])


def test_lora_trains_a_new_head_too():
    config = Hf(name=zoo.save_model(), task="text_classification", classes=3, lora=Lora(2))
    spec = build_model(config, Data(None), None)
    assert spec.module.score.weight.requires_grad
    trained_and_saved(spec, "run")
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained("run")
    assert_alike(loaded, spec.module, torch.arange(10, 20)[None])


def test_lora_settings_that_cannot_hold_are_refused():
    base = zoo.save_model(tie_word_embeddings=True)
    with pytest.raises(UsageError, match=r"names v_prj.*Did you mean v_proj"):
        built(base, Lora(2, targets=("q_proj", "v_prj")))
    with pytest.raises(UsageError, match="cannot be merged"):
        built(base, Lora(2, targets="lm_head", merge=True))
    trained_and_saved(built(base, Lora(2)), "run")
    with pytest.raises(UsageError, match=r"Go on with model\.lora\.rank=2"):
        built("./run", Lora(4))
    Path(base).rename("moved")
    with pytest.raises(UsageError, match=r"is an adapter for .*base, which is not there"):
        built("./run")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("dict shifted", "transformers shifts them again"),
        ("pair copied", "y equals x"),
        ("pair shifted twice", "y is x shifted twice"),
    ],
)
def test_labels_that_are_shifted_twice_or_never_are_refused(fault, message):
    batch = torch.utils.data.default_collate(zoo.labelled(fault))
    for config in [Hf(), Gpt(vocab_size=50)][: 1 + ("pair" in fault)]:
        spec = build_model(config, Data(None), None)
        with pytest.raises(UsageError, match=message):
            refuse_wrong_shift(config, spec, batch)
        ids = batch["input_ids"] if "dict" in fault else batch[0]
        refuse_wrong_shift(config, spec, {"input_ids": ids, "labels": ids})
        refuse_wrong_shift(config, spec, (ids[:, :-1], ids[:, 1:]))
        refuse_wrong_shift(config, spec, (ids * 0, ids * 0))


def test_a_run_on_copied_labels_is_refused(train):
    data = "data=custom", "data._target_=zoo_chat.labelled", "+data.fault=pair_copied"
    with pytest.raises(UsageError, match="y equals x"):
        train("model=hf", *data)


@pytest.mark.slow
def test_a_sweep_finds_packed_and_padded_equivalent(sweep):
    words = *LORA, "data.pack=false,true", "train.grad_accum=1,2", "precision=fp32,amp_bf16"
    summary = sweep(*tuning(zoo.save_model(), *words, "sweep.repeats=1"))
    verdicts = sorted(("precision=fp32" in row.overrides, row.parity) for row in summary.rows)
    assert verdicts == [(False, "reduced_precision")] * 4 + [(True, "equivalent")] * 4
    for row in summary.rows:
        assert row.compared_with.endswith("padded") == ("data.pack=True" in row.overrides)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words", ["data.pack=false", "train.grad_accum=4", "parallel=ddp parallel.nproc=2"]
)
def test_smollm_on_eight_rows_of_gsm8k_has_the_loss_that_trl_gives(train, shared_data, words):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        Auto.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    with shared_data("gsm8k-1000.jsonl").open() as lines:
        rows = [zoo.turns(*json.loads(line).values()) for line in itertools.islice(lines, 8)]
    file = zoo.write([{"messages": row} for row in rows])
    data = f"data.path={file}", "data.val_fraction=0", "train.steps=1", "train.export=false"
    record = train("model=hf", f"model.name={name}", *data, "model.lora.rank=8", *words.split())
    assert (record.facts["tokens"], record.facts["loss_tokens"]) == (1519, 828)
    assert record.losses[0] == approx(1.2779, abs=5e-5)


def test_the_tuner_tries_packing_the_chunked_loss_and_the_micro_batch():
    words = ["model=hf", "data.path=" + zoo.write_pairs()]
    space = Space(Composer(None).single(words)[0][1], words, Machine(4, compiler=False))
    reached = {space.reach((), move.words) for move in space.moves((), None)}
    assert {("data.pack=false",), ("train.chunked_loss=false",), ("train.grad_accum=2",)} <= reached


@pytest.mark.slow
@pytest.mark.parametrize("chunked", [True, False])
def test_validation_is_the_mean_over_all_labels_on_any_ranks(train, chunked):
    folder, words = zoo.save_model(), ("parallel=ddp", "parallel.nproc=2", "train.eval_every=3")
    zoo.write_pairs(8, "set/train.jsonl"), zoo.write_pairs(11, "set/valid.jsonl")
    record = train(*tuning(folder, *words, "data.path=set", f"train.chunked_loss={chunked}"))
    wanted = zoo.plain_loss(Auto.from_pretrained("run-1"), zoo.pairs(11)).item()
    assert (record.metrics.val_loss, record.metrics.val_samples) == (approx(wanted, rel=1e-5), 11)
