"""Wraps the few calls of torch through which every training script goes."""

import atexit
import functools
import inspect
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, dataloader

from trainspeed.script.inside import places, seeding
from trainspeed.script.inside.inputs import feed_of, size_of, tensors_in
from trainspeed.script.inside.memory import Resident
from trainspeed.script.inside.orders import Orders
from trainspeed.script.inside.redirect import Mirror
from trainspeed.script.inside.watch import Watch, leaves

F = TypeVar("F", bound=Callable[..., Any])


def install(orders: Orders, mirror: Mirror | None, resident: Resident) -> None:
    if orders.parity:
        seeding.seed_torch()
    watch = Watch(orders, resident)
    os.register_at_fork(after_in_child=watch.start_anew)
    atexit.register(watch.finish)
    for patch in (_modules, _backward, _optimizers, _loaders, _autocast):
        patch(watch)
    _saving(watch, mirror)
    for method in (Watch.is_root, Watch.before_forward, Watch.before_backward, Watch.after_update):
        _never_compiled(method, or_below=True)


def _never_compiled(function: F, or_below: bool = False) -> F:
    """In a script that compiles itself, Dynamo would take our frames for the script's."""
    frames: Any = torch._C._dynamo.eval_frame
    skip, usual = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
    strategy = frames._FrameExecStrategy(skip, skip if or_below else usual)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def _replace(owner: Any, name: str, or_below: bool = True) -> Callable[[F], F]:
    def replace(wrapper: F) -> F:
        functools.update_wrapper(_never_compiled(wrapper, or_below), getattr(owner, name))
        setattr(owner, name, wrapper)
        return wrapper

    return replace


def _modules(watch: Watch) -> None:
    stock, state_dict, settings = nn.Module.__call__, nn.Module.state_dict, watch.settings
    is_compiling = torch.compiler.is_compiling

    @_replace(nn.Module, "__call__", or_below=False)
    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return stock(self, *args, **kwargs)
        if watch.inside or not watch.is_root(self):
            if watch.probing:
                see(self, args)
            return stock(self, *args, **kwargs)
        training = watch.before_forward(self, args, kwargs)
        run, scope = prepare(self, training)
        watch.inside = True
        try:
            with scope:
                output = run(self, *args, **kwargs)
        finally:
            watch.inside, watch.probing = False, None
        return conclude(output, training)

    @functools.partial(_never_compiled, or_below=True)
    def see(layer: nn.Module, args: Any) -> None:
        if watch.probing:
            watch.probing.see(layer, args)

    @functools.partial(_never_compiled, or_below=True)
    def prepare(root: nn.Module, training: bool) -> tuple[Any, Any]:
        if not training or torch._C._is_tracing():
            return stock, nullcontext()
        scope = settings.around(root)
        if watch.snapshot:
            scope.enter_context(watch.snapshot.around_forward())
        # The first pass is eager, so that its layers can be seen.
        return stock if watch.probing else settings.compiled(root, stock), scope

    @functools.partial(_never_compiled, or_below=True)
    def conclude(output: Any, training: bool) -> Any:
        return settings.as_it_was(output) if training else output

    @_replace(nn.Module, "state_dict")
    def read_state(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (is_compiling() or kwargs.get("prefix")):
            watch.saw_state_dict(self)
        return state_dict(self, *args, **kwargs)


def _backward(watch: Watch) -> None:
    backward, grad, scale = torch.autograd.backward, torch.autograd.grad, torch.amp.GradScaler.scale
    scaled: list[tuple[Any, Any, Any]] = []

    @_replace(torch.amp.GradScaler, "scale")
    def scale_loss(self: Any, outputs: Any) -> Any:
        result = scale(self, outputs)
        if self.is_enabled():
            scaled[:], watch.settings.has_scaler = [(result, outputs, self)], True
        return result

    def watched(outputs: Any, run: Callable[[Any], Any], inputs: Any = None) -> Any:
        tensors = tensors_in(outputs)
        if (
            watch.in_backward
            or watch.inside
            or not tensors
            or type(tensors[0]).__name__ == "FakeTensor"
        ):
            return run(outputs)
        result, loss, scaler = scaled.pop() if scaled else (None, tensors[0], None)
        if result is not tensors[0]:
            loss, scaler = tensors[0], None
        watch.before_backward(tensors, loss if len(tensors) == loss.numel() == 1 else None)
        snapshot, scaling = watch.snapshot, inputs is None and watch.settings.loss_scaling
        weights = (
            leaves(tensors) if (snapshot or scaling) and inputs is None else tensors_in(inputs)
        )
        watch.in_backward = True
        try:
            with snapshot.rounding() if snapshot else nullcontext():
                found = scaling.backward(run, tensors, weights) if scaling else run(outputs)
        finally:
            watch.in_backward = False
        if snapshot:
            gradients = [weight.grad for weight in weights] if inputs is None else found
            snapshot.after_backward(weights, gradients, scaler.get_scale() if scaler else 1.0)
        return found

    @_replace(torch.autograd, "backward")
    def run_backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        watched(tensors, lambda outputs: backward(outputs, *args, **kwargs))

    @functools.wraps(grad)
    @functools.partial(_never_compiled, or_below=True)
    def run_grad(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # Beside an optimizer it serves a penalty or an attack, and ends no micro-batch.
        if torch.compiler.is_compiling() or watch.optimizers or kwargs.get("create_graph"):
            return grad(outputs, inputs, *args, **kwargs)
        inputs = inputs if isinstance(inputs, (Tensor, dict)) else tuple(inputs)
        return watched(outputs, lambda given: grad(given, inputs, *args, **kwargs), inputs)

    torch.autograd.grad = run_grad


def _optimizers(watch: Watch) -> None:
    construct, scaler_step = torch.optim.Optimizer.__init__, torch.amp.GradScaler.step

    @_never_compiled
    def update(optimizer: Any, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if watch.in_update:  # a wrapper's inner optimizer
            return step(*args, **kwargs)
        watch.in_update = True
        try:
            scaling = watch.settings.loss_scaling
            result = (
                scaling.step(optimizer, step, args, kwargs) if scaling else step(*args, **kwargs)
            )
        finally:
            watch.in_update = False
        if watch.snapshot:
            watch.snapshot.after_update(optimizer)
        watch.after_update(optimizer)
        return result

    def watch_steps_of(kind: Any) -> None:
        stock = kind.step

        @_replace(kind, "step", or_below=False)
        def step(self: Any, *args: Any, **kwargs: Any) -> Any:
            return update(self, stock, (self, *args), kwargs)

        # Dynamo breaks its graph at an optimizer's step anyway.
        vars(step).update(watched=True, _torchdynamo_disable=True)

    @_replace(torch.optim.Optimizer, "__init__")
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if not watch.inside:
            watch.optimizers.append(weakref.ref(self))
            watch.places.setdefault("optimizer", places.here())
        if not getattr(type(self).step, "watched", False):
            watch_steps_of(type(self))

    @_replace(torch.amp.GradScaler, "step", or_below=False)
    def step_unless_overflowed(self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """A step that the scaler skips has still taken its batch and its time."""
        if not self.is_enabled():
            return scaler_step(self, optimizer, *args, **kwargs)
        return update(optimizer, scaler_step, (self, optimizer, *args), kwargs)

    def fuse(kind: Any) -> None:
        stock = kind.__init__

        @_replace(kind, "__init__")
        def init_fused(self: Any, *args: Any, **kwargs: Any) -> None:
            stock(self, *args, **watch.settings.optimizer_options(kwargs))

    if "optimizer.fused" in watch.settings.asked:
        fuse(torch.optim.Adam)  # which AdamW calls
        fuse(torch.optim.SGD)


def _loaders(watch: Watch) -> None:
    base: Any = dataloader._BaseDataLoaderIter
    construct, begin = DataLoader.__init__, DataLoader.__iter__
    next_index, next_batch, signature = (
        base._next_index,
        base.__next__,
        inspect.signature(construct),
    )

    @_replace(DataLoader, "__init__")
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        given = signature.bind(self, *args, **kwargs).arguments
        watch.places.setdefault("loader", places.here())
        construct(**watch.settings.loader_options(dict(given)))

    @_replace(DataLoader, "__iter__")
    def iterate(self: Any) -> Any:
        feed, began = watch.feeds[feed_of(self.dataset, self._index_sampler)], time.perf_counter()
        if self._iterator is not None:  # persistent workers drop what they had been asked for
            vars(self._iterator).pop("_asked", None)
        if not feed.trains:
            feed.batches.clear()  # the script had only had a look at them
        iterator = begin(self)
        feed.wait_s += time.perf_counter() - began
        return iterator

    @_replace(base, "_next_index")
    def ask(self: Any) -> Any:
        indices = next_index(self)
        batched = self._auto_collation or isinstance(indices, list)
        size = len(indices) if batched and hasattr(indices, "__len__") else None
        vars(self).setdefault("_asked", deque()).append(size)
        return indices

    @_replace(base, "__next__")
    def take(self: Any) -> Any:
        if "_feed" not in vars(self):
            self._feed = feed_of(self._dataset, self._index_sampler)
        feed, began = watch.feeds[self._feed], time.perf_counter()
        try:
            batch = next_batch(self)
        finally:
            if threading.get_ident() == watch.thread:  # or it is the script's own prefetching
                feed.wait_s += time.perf_counter() - began
        feed.batches.append(size_of(self, vars(self).get("_asked", deque()), batch))
        feed.fresh, feed.workers = torch.is_grad_enabled(), self._num_workers
        watch.settings.has_loader = True
        return batch


def _autocast(watch: Watch) -> None:
    construct = torch.autocast.__init__

    @_replace(torch.autocast, "__init__")
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        if not torch.compiler.is_compiling():
            watch.settings.adjust_autocast(self, watch.in_backward)


def _saving(watch: Watch, mirror: Mirror | None) -> None:
    stock = torch.save

    @_replace(torch, "save")
    def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        named = isinstance(f, (str, os.PathLike))
        if named or hasattr(f, "name"):  # pickling a tensor saves it to a buffer
            watch.set_aside()
        stock(obj, mirror.for_writing(f) if mirror and named else f, *args, **kwargs)
