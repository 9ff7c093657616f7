"""Follows a script through its forward passes, backward passes and updates, and finds its steps.

A root is an outermost module with parameters. A step ends when the first optimizer has stepped,
or, with no optimizer, when a backward pass finds that the weights have moved since the last.
"""

import sys
import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainspeed.libraries import imported_versions
from trainspeed.script.inside import places
from trainspeed.script.inside.clock import Clock, local, number
from trainspeed.script.inside.inputs import Feed, InputLayout, first_input
from trainspeed.script.inside.memory import Resident
from trainspeed.script.inside.orders import Orders, Report
from trainspeed.script.inside.profiling import Profile, compiled_graphs
from trainspeed.script.inside.settings import Settings

_PROBES = 4


@dataclass
class _Step:
    losses: list[Tensor | float | None] = field(default_factory=list)
    inputs: list[tuple[int | None, Tensor | float | None]] = field(default_factory=list)
    """The samples and tokens of each call of the first root that a backward pass has followed."""
    asides: int = 0
    """Calls that are usual in an evaluation or a save."""
    evaluates: bool = False


class Watch:
    def __init__(self, orders: Orders, resident: Resident) -> None:
        self._orders, self._resident, self.report = orders, resident, Report(orders.folder)
        self.settings = Settings(orders.settings, self.report, in_parity=bool(orders.parity))
        self.roots: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        """For each outermost module, whether it has parameters."""
        self.places: dict[str, str | None] = {}
        self.optimizers: list[weakref.ref[Any]] = []
        self.start_anew()

    def start_anew(self) -> None:
        """Also in a forked process, which may be a rank."""
        orders, self.thread = self._orders, threading.get_ident()
        self.inside = self.in_backward = self.in_update = False
        self.probing: InputLayout | None = None
        self.feeds: dict[str, Feed] = defaultdict(Feed)
        self.snapshot = None
        if orders.parity:
            from trainspeed.script.inside.snapshot import Snapshot

            self.snapshot = Snapshot(self.report, **orders.parity)
        self._clock, self._step, self._done = Clock(self.report, self._resident), _Step(), 0
        self._profile = orders.profiler and Profile(orders.folder, **orders.profiler)
        self._trained: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._first: tuple[weakref.ref[nn.Module], InputLayout] | None = None
        self._calls: list[tuple[InputLayout, torch.Size, Tensor | float | None]] = []
        self._pacer: weakref.ref[Any] | None = None
        self._made_before = self._closures = 0
        self._probes: list[tuple[Tensor, Tensor]] = []
        self._facts: dict[str, Any] = {}

    def is_root(self, module: nn.Module) -> bool:
        if self.in_backward:  # recomputation calls a root's children by themselves
            return self.roots.get(module, False)
        if threading.get_ident() != self.thread:
            return False
        if module not in self.roots:
            self.roots[module] = next(module.parameters(), None) is not None
        return self.roots[module]

    def before_forward(self, root: nn.Module, args: Any, options: dict[str, Any]) -> bool:
        """Tells whether the call is part of training, and no evaluation."""
        trained, with_grad = root in self._trained, torch.is_grad_enabled()
        if self.in_backward:  # a checkpointed root's first pass was without gradients
            self._meet(root)
            return True
        if self.snapshot:
            self.snapshot.before_forward(root, first_input(args, options))
        if not with_grad or (trained and not root.training):
            self._step.asides += 1
        if not with_grad:
            if evaluates := not root.training and (trained or not self._trained):
                self.set_aside()
            return not evaluates
        self._meet(root)
        self._count(root, args, options)
        return True

    def _meet(self, root: nn.Module) -> None:
        if root not in self._trained and any(w.requires_grad for w in root.parameters()):
            self._trained.add(root)
            self.places.setdefault("forward", places.here())
            self.settings.meet(root)

    def _count(self, root: nn.Module, args: Any, options: dict[str, Any]) -> None:
        if self._first and self._first[0]() not in (root, None):
            return
        if (given := first_input(args, options)) is None or given.is_nested:
            return
        if self._first is None or self._first[0]() is None:
            self._first = weakref.ref(root), InputLayout(root, given.shape)
            self.probing = self._first[1]
            self.probing.see(root, args)
            self._facts |= {"input_shape": list(given.shape), "fingerprint": _fingerprint(given)}
        layout = self._first[1]
        self._calls.append((layout, given.shape, layout.tokens(given, options)))

    def saw_state_dict(self, module: nn.Module) -> None:
        self._step.asides += module in self._trained or any(
            child in self._trained for child in module.children()
        )

    def set_aside(self) -> None:
        """The script evaluates or saves."""
        self._step.asides += 1
        self._step.evaluates = True
        for feed in self.feeds.values():
            feed.fresh = False

    def before_backward(self, outputs: list[Tensor], loss: Tensor | None) -> None:
        if not self._pacer and not self.in_update:
            self._look_for_an_update(outputs)
        if self._clock.device != outputs[0].device and not self._done:
            self._clock.device = outputs[0].device
        if "backward" not in self.places:
            self.places["backward"] = places.here()
            self._facts["trainer"] = places.trainer()
            self.settings.begin(outputs[0].device)
        for feed in self.feeds.values():
            feed.trains |= feed.fresh
        self._closures += self.in_update
        if self._closures <= 1:  # L-BFGS goes over one batch many times
            self._step.losses.append(None if loss is None else number(loss))
            self._step.inputs += [(layout.samples(shape), n) for layout, shape, n in self._calls]
        self._calls = []

    def _look_for_an_update(self, outputs: list[Tensor]) -> None:
        """`weight.data.add_` leaves no other trace than the new values."""
        if any(not torch.equal(weight, old) for weight, old in self._probes):
            if self.snapshot:
                self.snapshot.after_update(None)
            self.settings.without_optimizer()
            self._end_step()
        weights = [w for w, _ in self._probes] or sorted(leaves(outputs), key=Tensor.numel)
        self._probes = [(w, w.clone()) for w in (local(w.detach()) for w in weights[:_PROBES])]

    def after_update(self, optimizer: Any) -> None:
        self._closures = 0
        if not self._step.losses:
            return
        pacer = self._pacer and self._pacer()
        newer = any(each() is optimizer for each in self.optimizers[self._made_before :])
        if pacer is None or newer:  # a new phase of training
            self._pacer, pacer, self._probes = weakref.ref(optimizer), optimizer, []
        if optimizer is pacer:
            self._made_before = len(self.optimizers)
            self._end_step()

    def _end_step(self) -> None:
        step, self._step = self._step, _Step()
        feeds = {key: feed for key, feed in self.feeds.items() if feed.trains}
        samples, tokens = zip(*step.inputs, strict=True) if step.inputs else ((None,), (None,))
        one_each = len(step.inputs) == len(step.losses) and len(self._alive()) <= 1
        self._clock.end_step(
            {
                "loss": None if any(each is None for each in step.losses) else step.losses,
                "samples": sum(samples) if one_each and None not in samples else None,
                "tokens": tokens if one_each and all(n is not None for n in tokens) else None,
                "batches": {key: feed.batches for key, feed in feeds.items()},
                "wait_s": sum(feed.wait_s for feed in feeds.values()) if feeds else None,
                "workers": max((feed.workers for feed in feeds.values()), default=0),
                "passes": len(step.losses) if len(self._alive()) <= 1 else 1,
                # An evaluation without `no_grad` shows as calls that no backward pass uses.
                "asides": step.asides + max(0, len(step.inputs) - len(step.losses)),
                "evaluates": step.evaluates,
                "graphs": compiled_graphs(),
            }
        )
        self._done += 1
        for feed in self.feeds.values():
            feed.batches, feed.wait_s = [], 0.0
        if self.snapshot:
            self.snapshot.end_step(step.losses, self._alive(), self._describe)
        else:
            self._between_steps(step.evaluates)

    def _between_steps(self, evaluated: bool) -> None:
        done, last = self._done, self._orders.steps
        if done == 1:
            self.settings.after_first_step(self._alive())
            self._clock.finish()
            self.report.send({"facts": self._describe()})
            if last is not None:
                self.report.wait_for_go()
            self._clock.restart()
        elif done in (2, 8):  # by now a GAN has shown all its parts
            self.report.send({"facts": self._describe()})
        if self._profile and last:
            self._profile.after(done, last, evaluated)
        if done == last:
            self.finish()
            self.report.end()

    def finish(self) -> None:
        if self._done:
            self._clock.finish()
            self.report.send({"facts": self._describe()})

    def _alive(self) -> list[Any]:
        return [optimizer for each in self.optimizers if (optimizer := each()) is not None]

    def _describe(self) -> dict[str, Any]:
        roots = list(self._trained)
        ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
        wrapped = [each for each in roots if isinstance(each, nn.parallel.DistributedDataParallel)]
        layers = [layer for root in roots for layer in root.modules()]
        names = sorted({type(_bare(root)).__name__ for root in roots})
        return {
            **self._facts,
            **self.settings.facts(self._alive()),
            "rank": dist.get_rank() if ranks > 1 else 0,
            "world_size": ranks,
            "replicated": any(each.process_group.size() == ranks for each in wrapped),
            "model": ", ".join(names) or None,
            "parameters": sum({id(w): w.numel() for r in roots for w in r.parameters()}.values()),
            "layers": sorted({kind.__name__ for each in layers for kind in type(each).__mro__}),
            "batch_dimension": self._first and self._first[1].dimension,
            "device": self._clock.device.type,
            "memory_mb": self._clock.peak_memory_mb(),
            "libraries": {"python": sys.version.split()[0], **imported_versions()},
            "places": self.places,
            "sources": places.sources(),
        }


def leaves(outputs: list[Tensor]) -> list[Tensor]:
    """The tensors that a backward pass from these gives a gradient."""
    found, seen = [], set()
    nodes: list[Any] = [output.grad_fn for output in outputs]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [following for following, _ in node.next_functions]
            found += [node.variable] if hasattr(node, "variable") else []
    return found


def _bare(root: Any) -> Any:
    while wrapped := root._modules.keys() & {"_orig_mod", "module"}:
        root = root._modules[min(wrapped)]
    return root


def _fingerprint(given: Tensor) -> float:
    values = local(given.detach())
    values = (values.to_dense() if values.is_sparse else values).flatten()[:4096].double()
    return float((values * torch.arange(len(values), device=values.device).sin()).sum())
