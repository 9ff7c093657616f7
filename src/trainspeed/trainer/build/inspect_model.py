"""Inspects the user's model and loss, where a run depends on what they do."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from trainspeed.config.layout import FEW_SAMPLES
from trainspeed.config.precision import Precision
from trainspeed.config.resolve import ResolvedConfig, sample_splits
from trainspeed.data.loaders.collate import training_collate, validation_collate
from trainspeed.interfaces import Batch, Data, ModelSpec
from trainspeed.models.lightning import ValidationStep
from trainspeed.parallel.process_groups import Mesh
from trainspeed.trainer.build.split_checks import choose_split, refuse_misfits
from trainspeed.trainer.device import Device, set_numeric_flags
from trainspeed.trainer.inspection.traits import Findings, Traits, agreed_traits, inspect_model
from trainspeed.trainer.loss.splitting import SAMPLES, TARGETS, Split
from trainspeed.trainer.objective import Objective
from trainspeed.trainer.private_apis import BatchNorm
from trainspeed.trainer.turns import Loss


@dataclass(frozen=True)
class ModelInspection:
    resolved: ResolvedConfig
    spec: ModelSpec
    objective: Objective
    data: Data
    mesh: Mesh
    device: Device
    first: Batch
    held_out: Batch
    place: Callable[[Any], Any]
    """Gives a copy of a micro-batch, and puts it and the model in one place."""
    note: Callable[[str], None]

    def run(self, manual: bool) -> tuple[Traits, list[Loss]]:
        """Collective. Sets the objective's splits, and gives that of each turn."""
        config, objective = self.resolved.config, self.objective
        found, losses = [], list[Loss]()
        for task in self.spec.turns or [self.spec.task]:
            objective.task = task
            objective.split = Split("samples") if task.takes_module else Split()
            found.append(Traits() if manual else self._for_training())
            name = task.describe(self.first.micro_batches[0]).rpartition(".")[2]
            taken = any(loss.name == name for loss in losses)
            losses.append(Loss(f"{name}_{len(losses)}" if taken else name, task, objective.split))
        traits = found[0]
        if len(found) > 1:  # that the turns use other parameters is no routing
            traits = agreed_traits([Findings(each) for each in found])
            traits.routed = any(each.routed for each in found)
        objective.task = self.spec.eval_task or self.spec.task
        if isinstance(objective.task, ValidationStep):  # it says itself how its figures add up
            objective.eval_split = Split("samples", needs_grad=traits.differentiates)
        elif config.train.eval_every and (self._users_loss or not self.spec.known):
            self._for_evaluation()
        _, objective.task, objective.split = losses[0]
        refuse_misfits(traits, objective, self.resolved)
        self._explain_batch_norm()
        return traits, losses

    def _for_training(self) -> Traits:
        config, layout, objective = self.resolved.config, self.resolved.layout, self.objective
        watchable = config.compile.name == "none" and not objective.task.takes_module
        if watchable and self._loss_code == "user":
            objective.split = Split("whole")
        wrapped = layout.engine != "none" or config.precision.master_weights
        matters = self._parts > 1 or wrapped or config.train.forward_only
        if not (matters and (self._users_loss or not self.spec.known)):
            return Traits()
        ranks = self._inspect(self.first)
        traits = agreed_traits(ranks)
        # These say more than a split's refusal would.
        refuse_misfits(traits, objective, self.resolved)
        if self._parts > 1:
            ragged = training_collate(self.data.train, config) is not None
            how = "Use parallel=single and train.grad_accum=1."
            objective.split = self._split(ranks, ragged, config.train.loss_per_micro_batch, how)
            objective.split = replace(
                objective.split, logs_counts=any(each.logs_counts for each in ranks)
            )
            several = config.train.grad_accum > 1 or layout.degrees.pipeline > 1
            deferred = objective.split.defers and layout.engine != "deepspeed"
            if objective.split.by == "terms" and several and not deferred:
                self.note(
                    "What the loss is divided by must be known before the first backward pass, so "
                    "each step begins with a forward pass that only counts."
                )
        objective.split = replace(objective.split, needs_grad=traits.differentiates)
        return traits

    def _for_evaluation(self) -> None:
        config, objective, source = self.resolved.config, self.objective, self.data.validation
        modes = {layer: layer.training for layer in objective.modules()}
        objective.eval()
        ranks = self._inspect(self.held_out)
        for layer, training in modes.items():
            layer.training = training
        count = min(size_of(source) or math.inf, config.train.eval_samples or math.inf)
        lenient = config.train.loss_per_micro_batch or count <= self.resolved.micro_batch_size
        ragged = validation_collate(source, config) is not None
        how = "Validation takes several batches: use train.eval_every=null."
        split = self._split(ranks, ragged, lenient or not self._users_loss, how)
        objective.eval_split = replace(split, needs_grad=agreed_traits(ranks).differentiates)

    def _inspect(self, batch: Batch) -> list[Findings]:
        config, found = self.resolved.config, Findings()
        if not config.parallel.meta_init:  # which has no weights yet
            micro_batch = self.place(batch.micro_batches[0])
            size = batch.samples // len(batch.micro_batches)
            set_numeric_flags(config, Precision())
            found = inspect_model(self.objective, self.spec.blocks, micro_batch, size, self.device)
            set_numeric_flags(config, config.precision)
        return self.mesh.world.gather(found)

    def _split(self, ranks: list[Findings], ragged: bool, lenient: bool, how: str) -> Split:
        split = choose_split(ranks, self._users_loss, ragged, lenient, how)
        trials = [found.whole for found in ranks if found.whole]
        counts = [
            {SAMPLES: 1, TARGETS: trial.targets or 0}.get(name, seen.count if seen else 0)
            for trial in trials
            if (name := split.only_term)
            for seen in [trial.addends.get(name)]
        ]
        steps = self.resolved.config.train.grad_accum
        guess = 2.0 ** round(math.log2(steps * (max(counts, default=0) or 1)))
        stateful = not trials or agreed_traits(ranks).stateful
        return replace(split, guess=guess, stateful=stateful)

    def _explain_batch_norm(self) -> None:
        config, layers = self.resolved.config, self.spec.module.modules()
        seen = config.train.batch_size // self._parts
        if config.parallel.sync_batch_norm:
            seen *= self.resolved.layout.degrees.data
        if seen < min(FEW_SAMPLES, config.train.batch_size) and any(map(normalises, layers)):
            self.note(
                f"BatchNorm sees {seen} of the {config.train.batch_size} samples at a time, "
                "which trains worse than the whole batch would."
            )

    @property
    def _parts(self) -> int:
        config = self.resolved.config
        pieces = config.train.grad_accum * (config.parallel.microbatches or 1)
        return sample_splits(self.resolved.layout) * pieces

    @property
    def _loss_code(self) -> str:
        return self.objective.task.loss_code(self.first.micro_batches[0])

    @property
    def _users_loss(self) -> bool:
        return self._loss_code == "user" or (self._loss_code == "model" and not self.spec.known)


def size_of(source: Any) -> int | None:
    """None for a stream of unknown length."""
    try:
        return len(source)
    except (TypeError, NotImplementedError):
        return None


def normalises(layer: nn.Module) -> bool:
    return isinstance(layer, BatchNorm) and layer.training
