"""How the losses of a batch's parts make the whole batch's loss, and how that is found out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trainspeed.errors import UsageError
from trainspeed.interfaces import Term, Terms
from trainspeed.trainer.loss.reductions import Addend

Rule = Literal["count", "sum", "targets", "samples", "constant"]
"""A term is a mean over its own count, a sum, a mean over the task's targets or over the samples,
or the same for any batch."""

SUM, SAMPLES, TARGETS = "sum", "samples", "targets"
_EPSILON = 1e-3
"""A smaller divisor only keeps a count of zero from dividing."""
ACCEPT = "Or accept the mean of the micro-batches' losses with train.loss_per_micro_batch=true."


@dataclass(frozen=True)
class Split:
    by: Literal["targets", "samples", "sum", "terms", "whole"] = "targets"
    """The first three are known on the host, and `terms` only from each forward pass.

    `whole` is a loss of the user's that is never split.
    """
    rules: Mapping[str, Rule] = field(default_factory=dict)
    in_model: bool = False
    """The model's own forward() reduces to one number, so it must be watched too."""
    lenient: bool = False
    """train.loss_per_micro_batch: a term that has no rule goes by the samples."""
    guess: float = 1.0
    """Near a rank's count of `only_term`. A power of two, so that it changes no rounding."""
    stateful: bool = True
    """A forward pass changes the model."""
    branches: bool = False
    """The loss may have terms that the trial passes did not meet."""
    needs_grad: bool = False
    """It calls `autograd.grad`, also where no backward pass follows."""
    logs_counts: bool = False
    """A number beside the loss has a count of its own, so each pass is watched for that."""

    @property
    def only_term(self) -> str | None:
        """One count can wait for the end of a step, as it scales the whole gradient."""
        names = {_name(key, rule) for key, rule in self.rules.items() if rule != "constant"}
        return names.pop() if len(names) == 1 and names != {SUM} else None

    @property
    def defers(self) -> bool:
        return bool(self.only_term) and not self.branches

    def terms(self, addends: Mapping[str, Addend], targets: int | None) -> Terms:
        found: Terms = {}
        constants = []
        for key, addend in addends.items():
            rule = self.rules.get(key) or self._unforeseen(key, addend)
            value = addend.value.float() * 0 if addend.muted else addend.value.float()
            if rule == "constant" and self.only_term:
                constants.append(value)
                continue
            count = {"count": addend.count, "sum": None, "targets": targets}.get(rule, 1.0)
            name = _name(key, rule)
            found[name] = Term(value + found[name].value if name in found else value, count)
        if constants and (name := self.only_term or "") in found:  # a mean leaves them as they are
            found[name] = found[name]._replace(value=sum(constants, found[name].value))
        return found

    def _unforeseen(self, key: str, addend: Addend) -> Rule:
        """A branch that the first batch did not take."""
        repeats = any(known.startswith(addend.place) for known in self.rules)
        if addend.kind == "mean" and not (addend.nonlinear or repeats):
            return "count"
        if addend.muted or addend.value == 0:
            return "sum"
        if self.lenient:
            return "samples"
        raise UsageError(unforeseen(key))


def unforeseen(key: str) -> str:
    return (
        f"The loss has a term at {key.partition(' #')[0]} that the first micro-batch's did not "
        f"have, so its share of the whole batch is not known. Compute it for every batch. {ACCEPT}"
    )


def _name(key: str, rule: Rule) -> str:
    return {"count": key, "constant": SAMPLES}.get(rule, rule)


@dataclass(frozen=True)
class Seen:
    """An `Addend` of a trial pass, as plain numbers."""

    kind: str
    value: float
    count: float
    fixed_count: bool
    """It came from a shape, not from the values of the batch."""
    from_batch: bool
    nonlinear: bool
    """In a number that comes from the batch."""
    muted: bool


class Trial(NamedTuple):
    """A trial pass over some samples."""

    samples: int
    targets: int | None
    loss: float
    addends: dict[str, Seen]
    reductions: int


def fitting_rules(
    whole: Trial, pieces: Sequence[Trial] | None, tolerance: float
) -> dict[str, list[Rule]]:
    """For each term, the rules by which the pieces give the whole, the most likely first.

    With no `pieces`, only what the calls themselves prove.
    """
    found: dict[str, list[Rule]] = {}
    for trial in (whole, *(pieces or ())):
        for key, seen in trial.addends.items():
            if key not in found:
                counts = {
                    t.addends[key].count for t in (whole, *(pieces or ())) if key in t.addends
                }
                rules = _candidates(seen, trial, pieces is None, counts)
                if pieces:
                    rules = [r for r in rules if _fits(r, key, whole, pieces, tolerance)]
                if rules or not seen.muted:
                    found[key] = rules
    return found


def _candidates(seen: Seen, trial: Trial, proven: bool, counts: set[float]) -> list[Rule]:
    """`counts` are the term's in all trial passes. With no label, any rule fits its values."""
    if not seen.from_batch:
        return ["constant", "count", "sum", "samples"]
    if seen.nonlinear:
        return []
    plain_sum = seen.kind != "mean" and counts == {1}
    if proven:
        if seen.kind == "mean" or seen.count == trial.samples > 1:
            return ["count"]
        return ["sum"] if plain_sum and seen.kind == "sum" and trial.samples > 1 else []
    others: list[Rule] = ["samples"] if trial.targets is None else ["targets", "samples"]
    if plain_sum:
        return ["sum", *others]
    by_a_constant = seen.kind == "sum" and len(counts) == 1 and seen.count > _EPSILON
    return ["sum", "count", *others] if by_a_constant else ["count", *others, "sum"]


def _fits(rule: Rule, key: str, whole: Trial, pieces: Sequence[Trial], tolerance: float) -> bool:
    present = [(piece, piece.addends[key]) for piece in pieces if key in piece.addends]
    if rule == "sum":
        joined = sum(seen.value for _, seen in present)
    else:
        counts = [
            {"count": seen.count, "targets": piece.targets or 0}.get(rule, piece.samples)
            for piece, seen in present
        ]
        joined = mean_by(counts, [seen.value for _, seen in present])
    seen = whole.addends.get(key)
    return close(joined, seen.value if seen and seen.count else 0.0, tolerance)


def mean_by(counts: Sequence[float], values: Sequence[float]) -> float:
    pairs = zip(counts, values, strict=True)
    return sum(count * value for count, value in pairs if count) / (sum(counts) or 1)


def close(one: float, other: float, tolerance: float) -> bool:
    return math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance / 100)
