"""The user's module with its loss and precision: the one module that strategies wrap."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from trainspeed.config.precision import Precision
from trainspeed.interfaces import IGNORE_INDEX, ModelSpec, Outcome, Term, Terms
from trainspeed.protocol import ADDEND
from trainspeed.trainer.extra_state import Changes, Extra, is_dense
from trainspeed.trainer.frozen_base import FrozenBase
from trainspeed.trainer.loss.chunked_head import ChunkedHead
from trainspeed.trainer.loss.reductions import Reductions
from trainspeed.trainer.loss.splitting import SUM, Split
from trainspeed.trainer.metrics import Metrics
from trainspeed.trainer.mixed_dtypes import MixedFormats
from trainspeed.trainer.private_apis import BatchNorm
from trainspeed.trainer.pytree import has_target, map_tensors

DTYPES = {
    "fp32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


class Objective(nn.Module):
    """Maps a micro-batch to its loss.

    Autocast is entered here, because DataParallel's threads inherit its flag but not its dtype.
    """

    def __init__(
        self, spec: ModelSpec, precision: Precision, device_type: str, channels_last: bool
    ) -> None:
        super().__init__()
        self.module = spec.module
        self.task, self.eval_task = spec.task, spec.eval_task
        # A loss may have weights or buffers of its own.
        tasks = filter(None, (spec.task, *spec.turns, spec.eval_task))
        held = (each for task in tasks for each in vars(task).values())
        self.extras = nn.ModuleList(dict.fromkeys(v for v in held if isinstance(v, nn.Module)))
        self.metrics = Metrics({})
        self.logged: Terms = {}
        """The further numbers of the last training pass."""
        self.precision = precision
        self.device_type = device_type
        self.channels_last = channels_last
        self.split = self.eval_split = Split()
        self.head: ChunkedHead | None = None
        self.frozen_base: FrozenBase | None = None
        self.mixes_formats = False
        """Some fp32 tensor of the module meets 16-bit ones."""
        self._built_names = _first_names(self.module)
        self._changes = Changes(self.module), Changes(self.extras)

    @property
    def first_names(self) -> dict[str, str]:
        """For each tensor's name in the module's state dict, the first name of the same tensor."""
        return _first_names(self.module) | self._built_names  # a pipeline stage drops the others'

    def tensors(self) -> dict[str, Tensor]:
        """This rank's weights and buffers, each once, under the names of the untouched module."""
        own, first = self.module.state_dict(keep_vars=True).items(), self.first_names
        named = {first.get(name, name): tensor for name, tensor in own}
        named |= self.extras.state_dict(prefix="loss/", keep_vars=True)
        return {name: tensor for name, tensor in named.items() if is_dense(tensor)}

    def extra_state(self) -> tuple[Extra, Extra]:
        """All other state, of the module and of the loss."""
        return self._changes[0].since_built(self.module), self._changes[1].since_built(self.extras)

    def lay_weights_channels_last(self) -> None:
        for tensor in self.module.parameters():
            if tensor.dim() == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)

    def cast_weights(self) -> dict[nn.Parameter, Tensor]:
        """Casts the module to the weights' format. Gives fp32 masters where they are wanted."""
        masters: dict[nn.Parameter, Tensor] = {}
        dtype, keep = DTYPES[self.precision.weights], self.precision.master_weights
        if dtype == torch.float32:
            return masters
        for module in self.module.modules():
            if keep and isinstance(module, BatchNorm):
                continue  # bf16 running statistics stop moving
            # A layer of torch's wants its buffers like its weights. The user's keep their digits.
            buffers = module.buffers(recurse=False) if _is_stock_layer(module) else ()
            for tensor in (*module.parameters(recurse=False), *buffers):
                if tensor.dtype == torch.float32:
                    if keep and isinstance(tensor, nn.Parameter) and tensor.requires_grad:
                        masters[tensor] = tensor.data
                    tensor.data = tensor.data.to(dtype)
        return masters

    def has_wide_buffers(self) -> bool:
        """Those that `cast_weights` spares. transformers' models cast their own results."""
        return any(
            buffer.dtype == torch.float32
            for module in self.module.modules()
            if not (_is_stock_layer(module) or type(module).__module__.startswith("transformers."))
            for buffer in module.buffers(recurse=False)
        )

    def forward(self, micro_batch: Any, whole: bool = False) -> Any:
        """The loss or its terms, or an evaluation's `whole` outcome. FSDP has its hooks here."""
        if self.channels_last or self.precision.weights != "fp32":
            if has_target(micro_batch):  # the target keeps its precision
                micro_batch = (*self.prepared(micro_batch[:-1]), micro_batch[-1])
            else:
                micro_batch = self.prepared(micro_batch)
        outcome = self.outcome(self.module, micro_batch, whole)
        if outcome.logged and not whole:
            self.logged.update(outcome.logged)
        return outcome if whole else outcome.terms or outcome.loss

    def outcome(self, model: Any, micro_batch: Any, evaluating: bool) -> Outcome:
        split = self.eval_split if evaluating else self.split
        task = (evaluating and self.eval_task) or self.task
        if self.head:
            model = self.head.without_logits(model, evaluating)
        logs_counts = task.logs_means if evaluating else split.logs_counts
        with self.casting(), self.mixing():
            if split.by not in ("terms", "whole") and not logs_counts:
                return task(model, micro_batch)
            seen = Reductions()
            with ExitStack() as watching:
                start = partial(watching.enter_context, seen)
                if in_model := split.in_model or task.takes_module:
                    start()
                outcome = task(model if in_model else _then(model, start), micro_batch)
        if split.by == "whole" and not evaluating:
            return outcome
        if split.by != "terms":
            return _with_counts(outcome, seen)
        targets = task.weight(micro_batch) if "targets" in split.rules.values() else None
        terms = split.terms(seen.addends(outcome.loss), targets)
        if (classes := outcome.targets) is not None and evaluating:
            classes = classes.masked_fill(classes == seen.ignore_index, IGNORE_INDEX)
        terms = terms or {SUM: Term(0 * outcome.loss, None)}
        return _with_counts(outcome._replace(targets=classes, terms=terms), seen)

    def mixing(self) -> AbstractContextManager[Any]:
        narrow = DTYPES[self.precision.weights]
        return MixedFormats(narrow) if self.mixes_formats else nullcontext()

    def casting(self) -> AbstractContextManager[Any]:
        if not self.precision.autocast:
            return nullcontext()
        return torch.autocast(self.device_type, DTYPES[self.precision.compute])

    def prepared(self, inputs: Any) -> Any:
        """In the weights' format and layout."""
        return map_tensors(self._prepare, inputs)

    def _prepare(self, tensor: Tensor) -> Tensor:
        if tensor.dtype != torch.float32:
            return tensor
        if self.channels_last and tensor.dim() == 4:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return tensor.to(DTYPES[self.precision.weights])


def _with_counts(outcome: Outcome, seen: Reductions) -> Outcome:
    """A mean with class weights or a mask is over another count than the samples."""
    logged = dict(outcome.logged or {})
    for name, number in (outcome.returned or {}).items():
        if addends := seen.means_in(number):
            del logged[name]
            for key, each in addends.items():
                count = None if each.kind == "unknown" else each.count
                logged[name + ADDEND + key] = Term(each.value.detach().float(), count)
    return outcome._replace(logged=logged, returned=None)


def _first_names(module: nn.Module) -> dict[str, str]:
    first: dict[int, str] = {}
    state = module.state_dict(keep_vars=True).items()
    return {name: first.setdefault(id(t), name) for name, t in state if is_dense(t)}


def _is_stock_layer(module: nn.Module) -> bool:
    container = type(module) in (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
    stock = type(module).__module__.startswith("torch.nn.") and not container
    return stock or isinstance(module, BatchNorm)


def _then(model: Any, start: Callable[[], object]) -> Any:
    """Watching costs time for each operator, so it begins only where the model has ended."""

    def call(*args: Any, **kwargs: Any) -> Any:
        output = model(*args, **kwargs)
        start()
        return output

    return update_wrapper(call, getattr(model, "forward", model), (), ())  # for its signature
