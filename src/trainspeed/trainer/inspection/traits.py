"""Learns what the user's model and loss do, from trial passes over pieces of the first batch."""

import operator
import random
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from trainspeed.errors import UsageError
from trainspeed.trainer.buffers import Merge, fitting_merges
from trainspeed.trainer.device import Device
from trainspeed.trainer.flops import drop_activation
from trainspeed.trainer.inspection.dry_run import cloned, take, untouched
from trainspeed.trainer.inspection.observer import Observer
from trainspeed.trainer.loss.reductions import Addend, Reductions
from trainspeed.trainer.loss.splitting import Seen, Trial, close
from trainspeed.trainer.objective import Objective


@dataclass
class Traits:
    """Parameters and buffers go by their names in the objective, and blocks by their numbers."""

    unused: set[str] = field(default_factory=set)
    """No pass used them."""
    routed: bool = False
    """Which parameters are used may depend on the batch."""
    loose_blocks: set[int] = field(default_factory=set)
    written: set[str] = field(default_factory=set)
    """forward() changes them in place."""
    set_from_batch: set[str] = field(default_factory=set)
    created: set[str] = field(default_factory=set)
    """Parameters that forward() adds."""
    merges: dict[str, list[Merge]] = field(default_factory=dict)
    """For each buffer that follows the batch, how the parts' values give the whole batch's."""
    stateful: bool = False
    reentrant: bool = False
    """It has `checkpoint(..., use_reentrant=True)`."""
    differentiates: bool = False
    """forward() calls `autograd.grad`."""


@dataclass
class Findings:
    """Of one rank. Plain data, so that the ranks can compare theirs."""

    traits: Traits = field(default_factory=Traits)
    whole: Trial | None = None
    """None if the pass failed. Training will then say why, or else is left to its defaults."""
    pieces: list[Trial] | None = None
    """None if the batch cannot be cut, or the passes draw noise that cannot be held still."""
    tolerance: float = 1e-4
    reads_batch: bool = False
    branches: bool = False
    in_model: bool = False
    logs_counts: bool = False
    """A number beside the loss is a mean over a count that follows the batch's values."""


class _Pass(NamedTuple):
    trial: Trial
    observer: Observer
    buffers: dict[str, Tensor]
    extremes: dict[str, str | None]


def inspect_model(
    objective: Objective, blocks: Sequence[nn.Module], micro_batch: Any, size: int, device: Device
) -> Findings:
    """`micro_batch` has `size` samples, and is where the model is."""
    inspector = _Inspector(objective, blocks, device)
    inspector.run(micro_batch, size)
    return inspector.found


class _Inspector:
    def __init__(self, objective: Objective, blocks: Sequence[nn.Module], device: Device) -> None:
        self._objective, self._blocks, self._device = objective, blocks, device
        self._names = {weight: name for name, weight in objective.named_parameters()}
        self._passes: list[_Pass] = []
        self.found = Findings()

    def run(self, micro_batch: Any, size: int) -> None:
        rows = [row % size for row in range(max(size, 3))]
        try:
            take(micro_batch, size, rows[:1])
        except ValueError:
            whole = self._try(cloned(micro_batch), size)
        else:
            whole = self._compare(micro_batch, size, rows)
        if whole:
            self.found.whole = whole.trial
            self._sum_up()

    def _compare(self, micro_batch: Any, size: int, rows: list[int]) -> _Pass | None:
        def over(chosen: list[int], seed: int = 0) -> _Pass | None:
            return self._try(take(micro_batch, size, chosen), len(chosen), seed)

        whole = over(rows)
        if self.found.traits.differentiates:  # that pass had dropped the activations
            self._passes.clear()
            whole = over(rows)
        if whole is None:
            return self._try(cloned(micro_batch), size) if size < len(rows) else None
        if self.found.traits.set_from_batch and not self._objective.training:
            return whole  # training will have set those weights before any evaluation
        # Unequal, to tell a mean over the samples from a mean of the pieces.
        cut = len(rows) // 3
        pieces = [over(rows[:cut]), over(rows[cut:])]
        if cut > 1:
            over(rows[-1:])  # one sample alone most often misses an expert
        done = [piece for piece in pieces if piece]
        again = over(rows, seed=1) if len(done) == 2 else None
        if again and close(again.trial.loss, whole.trial.loss, 1e-6):
            self.found.pieces = [piece.trial for piece in done]
            left = [(piece.trial.samples, piece.buffers) for piece in done]
            merges = fitting_merges(self._objective, whole.buffers, left, whole.extremes)
            self.found.traits.merges = merges
        return whole

    def _try(self, micro_batch: Any, samples: int, seed: int = 0) -> _Pass | None:
        traits, objective = self.found.traits, self._objective
        observer, seen = Observer(objective, self._blocks, micro_batch), Reductions()
        # The graph tells which parameters get a gradient. Its activations are not needed for that.
        lean = saved_tensors_hooks(drop_activation, operator.call)
        targets = objective.task.weight(micro_batch)

        def after_model(*_: Any) -> None:
            self.found.in_model |= bool(seen.visits)

        try:
            with (
                untouched(objective, self._device) as traces,
                objective.module.register_forward_hook(after_model),
                torch.enable_grad(),
            ):
                for reseed in (torch.manual_seed, random.seed, np.random.seed):
                    reseed(seed)
                with nullcontext() if traits.differentiates else lean, observer.watching():
                    with seen:
                        outcome = objective.task(objective.module, micro_batch)
                    addends = seen.addends(loss := outcome.loss)
                buffers = self._note_changes(observer)
                extremes = {name: observer.extreme(objective.get_buffer(name)) for name in buffers}
        except UsageError:
            if self._passes:
                return None
            raise
        except Exception:  # the user's code may not bear another batch size, or being watched
            return None
        finally:
            traits.differentiates |= observer.differentiates
        traits.written |= {self._names[weight] for weight in traces.written}
        traits.stateful |= traces.any
        self._walk(loss, observer)
        for number in (outcome.returned or {}).values():
            means = (seen.means_in(number) or {}).values()
            self.found.logs_counts |= any(isinstance(each.count, Tensor) for each in means)
        plain = {key: _plain(addend, observer) for key, addend in addends.items()}
        trial = Trial(samples, targets, loss.item(), plain, seen.visits.total())
        self._passes.append(_Pass(trial, observer, buffers, extremes))
        return self._passes[-1]

    def _note_changes(self, observer: Observer) -> dict[str, Tensor]:
        """Before the pass is undone. Gives the buffers that follow the batch."""
        traits, known = self.found.traits, set(self._names.values())
        for name, weight in self._objective.named_parameters():
            if name not in known:
                traits.created.add(name)
            elif weight in observer.set_from_batch or observer.from_batch(weight):
                traits.set_from_batch.add(name)
        buffers = self._objective.named_buffers()
        return {name: b.detach().clone() for name, b in buffers if observer.from_batch(b)}

    def _walk(self, loss: Tensor, observer: Observer) -> None:
        """Through the graph, for a parameter that only a kernel of the user's has read."""
        reached, waiting = set(), [loss.grad_fn]
        while waiting:
            if (node := waiting.pop()) is not None and node not in reached:
                reached.add(node)
                waiting += [following for following, _ in node.next_functions]
        reentrant = any(node.name() == "CheckpointFunctionBackward" for node in reached)
        leaves = {node.variable for node in reached if hasattr(node, "variable")}
        observer.used = leaves | observer.used if reentrant else leaves
        self.found.traits.reentrant |= reentrant

    def _sum_up(self) -> None:
        found, observers = self.found, [each.observer for each in self._passes]
        trained = {weight for weight in self._names if weight.requires_grad}
        missed = [trained - each.used for each in observers]
        found.traits.unused = {self._names[weight] for weight in set.intersection(*missed)}
        found.reads_batch = any(each.reads_batch for each in observers)
        found.branches = any(each.branches for each in observers)
        found.traits.routed = found.reads_batch and any(missed)
        found.tolerance = 2e-2 if any(each.narrow for each in observers) else found.tolerance
        for number in range(len(self._blocks)):
            calls = {each.calls[number] for each in observers}
            if 0 in calls or len(calls) > 1 or any(number in each.loose for each in observers):
                found.traits.loose_blocks.add(number)


def _plain(addend: Addend, observer: Observer) -> Seen:
    return Seen(
        addend.kind,
        addend.value.item(),
        float(addend.count),
        fixed_count=not isinstance(addend.count, Tensor),
        from_batch=observer.from_batch(addend.value),
        nonlinear=any(map(observer.from_batch, addend.nonlinear)),
        muted=addend.muted,
    )


def agreed_traits(ranks: Sequence[Findings]) -> Traits:
    """What any rank has seen, so that all of them decide alike."""
    each = [findings.traits for findings in ranks]
    joined = Traits(unused=set.intersection(*(traits.unused for traits in each)))
    for name in ("loose_blocks", "written", "set_from_batch", "created"):
        setattr(joined, name, set().union(*(getattr(traits, name) for traits in each)))
    for name in ("routed", "stateful", "reentrant", "differentiates"):
        setattr(joined, name, any(getattr(traits, name) for traits in each))
    joined.routed |= any(traits.unused != joined.unused for traits in each)
    for name, fitting in (item for traits in each for item in traits.merges.items()):
        joined.merges[name] = [m for m in joined.merges.get(name, fitting) if m in fitting]
    return joined
