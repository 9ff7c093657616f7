"""From what trial passes found to a decision before training: how to split, or what to refuse."""

from collections.abc import Sequence

from torch import nn

from trainspeed.config.resolve import ResolvedConfig
from trainspeed.errors import UsageError
from trainspeed.trainer.buffers import Merge
from trainspeed.trainer.inspection.traits import Findings, Traits
from trainspeed.trainer.loss.splitting import ACCEPT, Rule, Split, close, fitting_rules, mean_by


def choose_split(
    ranks: Sequence[Findings], users_loss: bool, ragged: bool, lenient: bool, how: str
) -> Split:
    """`ragged` parts come from a collate function. `how` says what splits, with the remedy."""
    tried = [each for each in ranks if each.whole]
    if not users_loss:
        if not (lenient or all(_is_mean_by("targets", each) for each in tried if each.pieces)):
            raise _refusal("The model's output for a sample depends on the other samples", how)
        return Split()
    if not tried:
        return Split("terms", {}, True, lenient)
    rules: dict[str, list[Rule]] = {}
    for each in tried:
        assert each.whole
        for key, fitting in fitting_rules(each.whole, each.pieces, each.tolerance).items():
            rules[key] = [rule for rule in rules.get(key, fitting) if rule in fitting]
    if not (stuck := [key for key, fitting in rules.items() if not fitting]):
        chosen = {key: fitting[0] for key, fitting in rules.items()}
        if not (ragged or any(each.reads_batch for each in tried)):
            if set(chosen.values()) == {"sum"}:
                return Split("sum")
            if all(_goes_by_samples(chosen, each) for each in tried):
                return Split("samples")
        in_model, branches = any(e.in_model for e in tried), any(e.branches for e in tried)
        return Split("terms", chosen, in_model, lenient, branches=branches)
    if all(map(_loops_over_samples, tried)):
        for by in ("samples", "sum", "targets"):
            if all(_is_mean_by(by, each) for each in tried):
                return Split(by)
    if lenient:
        return Split()
    place = stuck[0].partition(" #")[0]
    term = "The loss" if place == "the loss" else f"The loss's term at {place}"
    if all(each.pieces for each in tried):
        raise _refusal(f"{term} is neither a mean nor a sum over the samples", how)
    raise _refusal(f"{term} is not known to be a mean or a sum over the samples", how)


def _refusal(cause: str, how: str) -> UsageError:
    return UsageError(
        f"{cause}, so micro-batches do not add up to the batch's loss. {how} {ACCEPT}"
    )


def _is_mean_by(by: str, found: Findings) -> bool:
    assert found.whole and found.pieces
    losses = [piece.loss for piece in found.pieces]
    counts = [
        p.samples if by == "samples" or p.targets is None else p.targets for p in found.pieces
    ]
    joined = sum(losses) if by == "sum" else mean_by(counts, losses)
    return close(joined, found.whole.loss, found.tolerance) or joined != joined  # NaN is no proof


def _goes_by_samples(rules: dict[str, Rule], found: Findings) -> bool:
    """Then parts of one size have one weight, and no pass need be watched."""
    if not (found.whole and found.pieces):
        return False
    for key, rule in rules.items():
        trials = [trial for trial in (found.whole, *found.pieces) if key in trial.addends]
        each = [trial.addends[key].count / trial.samples for trial in trials]
        steady = all(trial.addends[key].fixed_count for trial in trials) and len(trials) == 3
        steady = steady and close(min(each), max(each), 1e-9)
        if not (rule in ("samples", "constant") or (rule == "count" and steady)):
            return False
    return True


def _loops_over_samples(found: Findings) -> bool:
    """It reduces each sample by itself, so only the loss as a whole can be compared."""
    if not (found.whole and found.pieces):
        return False
    few, more = (piece.reductions for piece in found.pieces)
    return few < more < found.whole.reductions


def choose_merges(traits: Traits, module: nn.Module, lenient: bool) -> dict[str, Merge]:
    stored = module.state_dict()
    for name, fitting in traits.merges.items():
        if not fitting and name in stored and not lenient:
            raise UsageError(
                f"The buffer {_shown(name)} follows the batch, and the ranks' values do not give "
                "the whole batch's. Use parallel=single, or accept the first rank's with "
                "train.loss_per_micro_batch=true."
            )
    return {name: fitting[0] for name, fitting in traits.merges.items() if fitting}


def refuse_misfits(traits: Traits, module: nn.Module, resolved: ResolvedConfig) -> None:
    """What a layout would train wrongly, or crash on in torch's words."""
    config, engine = resolved.config, resolved.layout.engine
    name, several = config.parallel.name, resolved.layout.degrees.data > 1
    trained = {key: weight for key, weight in module.named_parameters() if weight.requires_grad}
    complex_ = [key for key, weight in trained.items() if weight.is_complex()]
    scaled = any(p and p.compute == "fp16" for p in (config.precision, resolved.later_precision))
    gathers = engine == "fsdp" or (engine == "deepspeed" and config.parallel.zero_stage == 3)
    for applies, message in (
        (
            traits.created,
            f"forward() creates the parameter {_first(traits.created)}, which no optimizer would "
            "get. Create it in __init__, or use a lazy layer such as nn.LazyLinear.",
        ),
        (
            traits.set_from_batch and several,
            f"forward() changes the weight {_first(traits.set_from_batch)} by the batch, as "
            "max_norm or a first-batch initialisation does, so the ranks would hold different "
            "models. Use parallel=single, or start from weights that it leaves alone.",
        ),
        (
            traits.written and config.parallel.spec.updates_a_copy,
            f"forward() changes the weight {_first(traits.written)} in place, and parallel={name} "
            "updates a copy that would not see it. Use parallel=ddp or fsdp.",
        ),
        (
            traits.differentiates and gathers,
            "forward() calls autograd.grad, which needs weights that sharding has freed by then. "
            "Use parallel=ddp or zero1.",
        ),
        (
            traits.routed and engine == "deepspeed" and several,
            "This model uses other parameters for other samples, and DeepSpeed would mix up the "
            "ranks' gradients. Use parallel=zero1 or fsdp.",
        ),
        (
            traits.routed and traits.reentrant and engine == "ddp",
            "DDP cannot find a batch's unused parameters through a reentrant checkpoint. Call "
            "checkpoint() with use_reentrant=False.",
        ),
        (
            complex_ and scaled,
            f"{_first(complex_)} is complex, and loss scaling takes no complex gradients. "
            "Use precision=amp_bf16 or fp32.",
        ),
        (
            complex_ and config.parallel.spec.has_one_dtype,
            f"{_first(complex_)} is complex, and parallel={name} keeps all weights in one format. "
            "Use parallel=ddp or fsdp.",
        ),
        (
            name == "zero1" and len({weight.dtype for weight in trained.values()}) > 1,
            "The trained weights have several formats, and parallel=zero1 keeps them in one. "
            "Use parallel=ddp or fsdp.",
        ),
    ):
        if applies:
            raise UsageError(message)


def _first(names: Sequence[str] | set[str]) -> str:
    return _shown(min(names, default=""))


def _shown(name: str) -> str:
    return name.removeprefix("module.")
