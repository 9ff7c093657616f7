"""A module's own training_step and validation_step, as a LightningModule has them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainspeed.errors import UsageError
from trainspeed.interfaces import Outcome, Task, Term, Terms
from trainspeed.models.own_step import UsersCode, as_number, compared_in, is_number, outcome_of
from trainspeed.targets import unfilled
from trainspeed.trainer.lightning_host import defines
from trainspeed.trainer.loss.splitting import SAMPLES
from trainspeed.trainer.metrics import numbers_in


class TrainingStep(UsersCode):
    def __init__(self, module: Any, usual: Task) -> None:
        super().__init__(f"{type(module).__name__}.training_step", usual)
        self._indexed = _takes_index(module.training_step)

    def __call__(self, module: Any, micro_batch: Any) -> Outcome:
        host = module.trainer
        host.follow_weights()
        output = module.training_step(micro_batch, *[host.batch_idx] * self._indexed)
        if output is None and host.manual:
            outcome = Outcome(torch.zeros((), device=next(module.parameters()).device))
        else:
            outcome = outcome_of(output, self._name)
        others = output if isinstance(output, Mapping) else {}
        host.output = None if output is None else {**others, "loss": outcome.loss.detach()}
        logged = {name: each for name, each in host.take_logged().items() if name != "loss"}
        return outcome._replace(
            logged=(outcome.logged or {}) | _as_terms(logged, outcome.loss),
            returned=(outcome.returned or {}) | {name: each[0] for name, each in logged.items()},
        )


class ValidationStep(UsersCode):
    """As in Lightning, the figures are means of the batches', weighted by their sizes."""

    def __init__(self, module: Any, training: TrainingStep, usual: Task) -> None:
        super().__init__(f"{type(module).__name__}.validation_step", usual)
        self._training, self._own = training, defines(module, "validation_step")
        self._indexed = self._own and _takes_index(module.validation_step)
        self.needs_all_batches = defines(module, "on_validation_epoch_end") or any(
            hasattr(layer, "distributed_available_fn") for layer in module.modules()
        )
        self._index = 0

    def before_evaluation(self, module: Any) -> None:
        host, self._index = module.trainer, 0
        host.validating = True
        host.take_logged()
        host.call("on_validation_start")
        host.call("on_validation_epoch_start")

    def __call__(self, module: Any, micro_batch: Any) -> Outcome:
        host, index, output = module.trainer, self._index, None
        self._index += 1
        host.call("on_validation_batch_start", micro_batch, index)
        if self._own:
            output = module.validation_step(micro_batch, *[index] * self._indexed)
        host.call("on_validation_batch_end", output, micro_batch, index)
        logged = _as_terms(host.take_logged(), beside := next(module.parameters()))
        returned = output.get("loss") if isinstance(output, Mapping) else output
        losses = [logged[name] for name in ("val_loss", "val/loss") if name in logged]
        if isinstance(returned, Tensor) and not returned.dim():
            losses.append(Term(as_number(returned, beside), None))
        losses += [term for name, term in logged.items() if "loss" in name]
        loss, count = losses[0] if losses else Term(self._training_loss(module, micro_batch), None)
        terms = {SAMPLES if count is None else "batch_size": Term(loss, count or 1.0)}
        return Outcome(loss, terms=terms, logged=logged, compared=compared_in(output))

    def _training_loss(self, module: Any, micro_batch: Any) -> Tensor:
        if module.trainer.manual:
            raise UsageError(
                f"{self._name} gives no loss. Have it return one or log `val_loss`, or use "
                "train.eval_every=null."
            )
        return self._training(module, micro_batch).loss

    def after_evaluation(self, module: Any) -> dict[str, float]:
        host, figures = module.trainer, dict[str, float]()
        host.call("on_validation_epoch_end")
        metrics = host.take_metrics()
        for name, metric in metrics.items():
            figures |= numbers_in(name, metric.compute())
        for metric in metrics.values():
            metric.reset()
        figures |= {name: float(value) for name, (value, _) in host.take_logged().items()}
        host.call("on_validation_end")
        host.validating = False
        return figures


def _takes_index(method: Any) -> bool:
    needed = unfilled(method, {})
    if len(needed) > 2:
        raise UsageError(
            f"{method.__name__} takes ({', '.join(needed)}), but is called with the batch and its "
            "index. For several optimizers, set automatic_optimization = False."
        )
    return len(needed) != 1


def _as_terms(logged: Mapping[str, tuple[Any, int | None]], beside: Tensor) -> Terms:
    return {name: Term(as_number(v, beside), n) for name, (v, n) in logged.items() if is_number(v)}
