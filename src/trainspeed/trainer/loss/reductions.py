"""Reads a loss as a sum of terms, each with the count that it was divided by.

It watches the calls that reduce a tensor to one number, and the arithmetic on those numbers.
"""

import functools
import itertools
import operator
import sys
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from trainspeed.interfaces import IGNORE_INDEX

_ELEMENTWISE = {
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.kl_div,
    F.poisson_nll_loss,
    F.gaussian_nll_loss,
    F.soft_margin_loss,
    F.hinge_embedding_loss,
    F.margin_ranking_loss,
}
_BY_ROW = {
    F.cosine_embedding_loss,
    F.triplet_margin_loss,
    F.multi_margin_loss,
    F.multilabel_margin_loss,
    F.multilabel_soft_margin_loss,
}
_OPERATIONS = {
    name: operation
    for operation, names in {
        "add": "add radd iadd",
        "sub": "sub isub subtract",
        "rsub": "rsub",
        "mul": "mul rmul imul multiply",
        "div": "div idiv truediv itruediv divide true_divide",
        "neg": "neg negative",
        "same": "float double half bfloat16 to type type_as cpu cuda clone contiguous nan_to_num "
        "view reshape squeeze unsqueeze flatten getitem sum mean",
    }.items()
    for name in names.split()
}


@dataclass(frozen=True)
class Addend:
    place: str
    """The file and line of the reduction, then a # and what else tells it from others."""
    visit: int
    kind: Literal["mean", "sum", "unknown"]
    value: Tensor
    count: Tensor | float
    """What it was divided by, up to a constant."""
    nonlinear: tuple[Tensor, ...] = ()
    """The parts add up to the whole only if none of these depends on the batch."""
    muted: bool = False
    """It was multiplied by 0, as a weight that is warming up is. `value` leaves that out."""
    tally: bool = False
    """It began as a sum of integers, as an accuracy does. In a product it is the weight."""


class Reductions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.visits: Counter[str] = Counter()
        self.ignore_index = IGNORE_INDEX
        self._known: dict[int, tuple[Tensor, list[Addend]]] = {}
        self._stacks: dict[int, tuple[Tensor, Sequence[Tensor] | None]] = {}
        """Vectors of terms, each with its elements as far as they are known."""
        self._copies: dict[int, tuple[Any, Tensor]] = {}
        """What `detach` and `item` gave, each with the term that it was taken of."""
        self._sums: list[Tensor] = []
        self._tallies: dict[int, Tensor] = {}
        """Sums of integers and their multiples, which are terms once they turn into floats."""
        self._unclamped: dict[int, tuple[Tensor, Tensor]] = {}
        """Sums and what `clamp` gave, each with its value before any clamping."""
        self._last_count: Tensor | float = 1.0

    def addends(self, loss: Tensor) -> dict[str, Addend]:
        """By a name that is the same for the same term of any batch."""
        found: dict[str, Addend] = {}
        for each in self._of(loss, "the loss"):
            name = f"{each.place} {each.visit}/{self.visits[each.place]}"
            while name in found:  # one reduction may go into the loss twice
                name += "+"
            found[name] = each
        return found

    def means_in(self, number: Any) -> dict[str, Addend] | None:
        """Of a number beside the loss. None unless it is a sum of means and constants."""
        _, term = self._copies.get(id(number), (None, number))
        if id(term) not in self._known:
            return None
        found = self.addends(term)
        linear = not any(each.nonlinear or each.muted for each in found.values())
        return found if linear and any(each.kind != "unknown" for each in found.values()) else None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.compile traces this method, so all but the rare cases pass straight through.
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if self._stacks and name not in ("sum", "mean") and self._takes_a_stack(args):
            return self._on_a_stack(func, args, kwargs)
        if name in _SIZES and args[0].numel() == 0:  # as in `max(len(chosen), 1)`
            self._sums.append(args[0].new_zeros(()))
        if name == "detach" and id(args[0]) in self._known and not torch.is_grad_enabled():
            return self._arithmetic(func, "same", args, kwargs)  # DeepSpeed's hooks do this
        if name in _COPIES and id(args[0]) in self._known:
            return self._copied(func, args, kwargs)
        if name in _ARITHMETIC and args and _is_number(args[0]):
            operation = _OPERATIONS[name.strip("_")]
            if operation == "same" or _is_number(args[:2][-1]):
                return self._arithmetic(func, operation, args, kwargs)
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and (
            result.dim() == 0 or (func is torch.stack and result.dim() == 1)
        ):
            return self._reduced(func, args, kwargs, result)
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _copied(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        _, term = self._copies.get(id(args[0]), (None, args[0]))
        self._copies[id(result)] = result, term
        is_scalar = isinstance(result, Tensor) and result.dim() == 0
        return self._reduced(func, args, kwargs, result) if is_scalar else result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _takes_a_stack(self, args: Any) -> bool:
        return any(id(each) in self._stacks for each in args)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _on_a_stack(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """As in `(torch.stack(losses) * weights).sum()`. It goes element by element."""
        result = func(*args, **kwargs)
        if not _is_float(result):
            return result
        name = getattr(func, "__name__", "").strip("_")
        known = self._stacks.get(id(args[0]), (None, None))[1]
        if known and name == "getitem" and type(args[1]) is int:
            return known[args[1]]
        if known and name in _CASTS:
            return self._stacked(known, result)
        plain = len(args) == 2 and not kwargs and result.dim() == 1 and result is not args[0]
        if plain and name in _ON_ELEMENTS:
            left, right = (self._elements(each, len(result)) for each in args)
            if left and right:
                operation, apply = _ON_ELEMENTS[name]
                pairs = zip(left, right, strict=True)
                elements = [self._arithmetic(apply, operation, pair, {}) for pair in pairs]
                return self._stacked(elements, torch.stack(elements))
        self._keep(result, [replace(self._new("unknown", result.sum()), nonlinear=(result,))])
        if result.dim():
            self._stacks[id(result)] = result, None
        return result

    def _stacked(self, elements: Sequence[Tensor], result: Tensor) -> Tensor:
        self._keep(result, [addend for each in elements for addend in self._of(each)])
        self._stacks[id(result)] = result, list(elements)
        return result

    def _elements(self, operand: Any, count: int) -> Sequence[Any] | None:
        if id(operand) in self._stacks:
            return self._stacks[id(operand)][1]
        return list(operand.expand(count)) if isinstance(operand, Tensor) else [operand] * count

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _reduced(self, func: Any, args: Any, kwargs: dict[str, Any], result: Tensor) -> Tensor:
        name = getattr(func, "__name__", "")
        if name in ("sum", "count_nonzero"):
            self._sums.append(result)
            self._unclamped[id(result)] = result, result
            if not result.is_floating_point():
                self._tallies[id(result)] = result
        elif name in ("clamp", "clamp_min", "clip") and args:
            self._unclamped[id(result)] = result, args[0]
        if not result.is_floating_point() or not args:
            return result
        if func is torch.stack:
            if any(id(each) in self._known for each in args[0]):
                self._stacked(args[0], result)
        elif id(args[0]) in self._known and name in ("sum", "mean"):  # of a stack of terms
            size = args[0].numel() if name == "mean" else 1
            stacked = self._known[id(args[0])][1]
            self._keep(result, [replace(each, value=each.value / size) for each in stacked])
        elif any(id(each) in self._known for each in args):
            self._keep(result, [replace(self._new("unknown", result), nonlinear=(result,))])
        elif name == "sum" or kwargs.get("reduction") == "sum":
            self._keep(result, [self._new("sum", result, 1.0)])
        elif (count := _count(func, args, kwargs)) is not None:
            result = _unless_empty(result, count)
            self._keep(result, [self._new("mean", result, count)])
            self._last_count = count
        if func in (F.cross_entropy, F.nll_loss):
            self.ignore_index = kwargs["ignore_index"]
        return result

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _arithmetic(self, func: Any, operation: str, args: Any, kwargs: dict[str, Any]) -> Any:
        left, right = args[0], args[0] if operation in ("same", "neg") else args[:2][-1]
        scaled = operation == "mul" and not isinstance(right, Tensor)
        if id(left) in self._tallies and (scaled or operation in ("same", "div")) and not kwargs:
            return self._on_a_tally(func, operation, args)
        tracked = id(left) in self._known or id(right) in self._known
        floats = [each for each in (left, right) if _is_float(each)]
        plain = operation == "same" or (len(args) <= 2 and not kwargs)
        if not (plain and (tracked or (operation != "same" and _all_scalars(floats)))):
            result = func(*args, **kwargs)
            if isinstance(result, Tensor) and result.dim() == 0:  # the mean of one sample
                return self._reduced(func, args, kwargs, result)
            return result
        if operation == "same":
            addends = self._of(left)
        elif operation == "neg":
            addends = _negated(self._of(left))
        elif operation in ("add", "sub", "rsub"):
            one, other = (self._of(each, like=floats[0]) for each in (left, right))
            addends = _negated(one) if operation == "rsub" else one
            addends += _negated(other) if operation == "sub" else other
        elif operation == "mul":
            term, factor = sorted((left, right), key=self._likeness, reverse=True)
            addends = [self._times(each, factor) for each in self._of(term)]
        else:
            addends = [self._over(each, right) for each in self._of(left, like=floats[0])]
            args = left, _not_zero(right, left)
        result = func(*args, **kwargs)
        if _is_float(result):
            self._keep(result, addends)
        return result

    def _on_a_tally(self, func: Any, operation: str, args: Any) -> Any:
        tally = args[0]
        result = func(tally, _not_zero(args[1], tally)) if operation == "div" else func(*args)
        if _is_float(result):
            term = replace(self._new("sum", tally.float(), 1.0), tally=True)
            term = self._over(term, args[1]) if operation == "div" else term
            self._keep(result, [term])
        elif isinstance(result, Tensor):
            self._tallies[id(result)] = result
        return result

    def _times(self, term: Addend, factor: Any) -> Addend:
        if not isinstance(factor, Tensor) and factor == 0:
            return replace(term, muted=True)
        term, factor = _scaled(term, term.value * _scalar(factor), factor)
        if term.kind == "sum":  # as in `total * (1 / n)`
            return replace(term, count=term.count / abs(_not_zero(factor, 0)))
        return term

    def _over(self, term: Addend, divisor: Any) -> Addend:
        quotient = term.value / _not_zero(_scalar(divisor), term.value)
        _, unclamped = self._unclamped.get(id(divisor), (None, None))
        divided, divisor = _scaled(term, quotient, divisor)
        if term.kind == "mean" and not isinstance(divisor, Tensor):
            return divided
        count = term.count * abs(divisor)
        if term.kind == "sum" and unclamped is not None:
            count = count * ~((term.value == 0) & (unclamped == 0))
        elif term.kind == "sum" and len(self._sums) > 1 and _may_be_one(divisor):
            # `max(n, 1)` hides an empty part: both its total and its n are then sums of zero.
            zeros = sum((each == 0).to(term.value.device) for each in self._sums)
            count = count * ~((term.value == 0) & (divisor == 1) & (zeros > 1))
        self._last_count = count
        return replace(
            divided, count=count, kind="mean" if isinstance(divisor, Tensor) else term.kind
        )

    def _likeness(self, factor: Any) -> int:
        """Which of two factors is the term, and which its weight."""
        _, addends = self._known.get(id(factor), (None, []))
        reduced = any(each.kind != "unknown" and not each.tally for each in addends)
        return isinstance(factor, Tensor) + _is_float(factor) + reduced

    def _of(
        self, number: Any, place: str | None = None, like: Tensor | None = None
    ) -> list[Addend]:
        if not isinstance(number, Tensor):
            assert like is not None
            return [self._new("unknown", like.new_full((), number), 1.0)] if number else []
        if id(number) not in self._known:
            return [self._new("unknown", number, place=place)]
        addends = self._known[id(number)][1]
        # The tensor itself where it will do: an autograd.Function gives it a graph only later.
        if len(addends) == 1 and not addends[0].muted:
            return [replace(addends[0], value=_scalar(number).clone())]
        if number.requires_grad and not any(each.value.requires_grad for each in addends):
            return [self._new("unknown", number, place=place)]
        return list(addends)

    def _new(self, kind: Any, value: Tensor, count: Any = None, place: str | None = None) -> Addend:
        """An unknown reduction is first tried with the latest count, as it may wrap that mean."""
        place = f"{place} #{kind}" if place else f"{_caller()} {kind}"
        self.visits[place] += 1
        count = self._last_count if count is None else count
        return Addend(place, self.visits[place], kind, _scalar(value).clone(), count)

    def _keep(self, result: Tensor, addends: list[Addend]) -> None:
        self._known[id(result)] = result, addends  # with the tensor, or its id could be reused


_CASTS = frozenset(("float", "double", "to", "clone", "contiguous"))
_COPIES = frozenset(("detach", "item", "__float__"))
_SIZES = frozenset(("__len__", "numel", "size"))
_ON_ELEMENTS = {
    **dict.fromkeys(("add", "radd"), ("add", operator.add)),
    **dict.fromkeys(("mul", "rmul"), ("mul", operator.mul)),
    **dict.fromkeys(("div", "truediv"), ("div", operator.truediv)),
    "sub": ("sub", operator.sub),
}
_ARITHMETIC = frozenset(form for name in _OPERATIONS for form in (name, f"{name}_", f"__{name}__"))


def _count(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | float | None:
    """The denominator of one of torch's means."""
    first = args[0]
    if func in (torch.mean, Tensor.mean):
        return float(first.numel())
    if func in (torch.nanmean, Tensor.nanmean):
        return (~first.isnan()).sum()  # type: ignore[no-any-return]
    if kwargs.get("reduction") == "batchmean":
        return float(len(first))
    if kwargs.get("reduction") != "mean":
        return None
    if func in (F.cross_entropy, F.nll_loss):
        targets, weights = args[1], kwargs.get("weight")
        if targets.is_floating_point():
            return float(first.numel())
        kept: Tensor = targets != kwargs["ignore_index"]
        if weights is None:
            return kept.sum()
        return (weights.detach()[targets.long() * kept] * kept).sum()  # type: ignore[no-any-return]
    if func in _ELEMENTWISE:
        if func in (F.mse_loss, F.l1_loss) and kwargs.get("weight") is not None:
            return kwargs["weight"].detach().sum()  # type: ignore[no-any-return]
        return float(torch.broadcast_shapes(first.shape, args[1].shape).numel())
    if func is F.ctc_loss:
        return float(first.shape[1] if first.dim() == 3 else 1)
    return float(first.shape[:-1].numel()) if func in _BY_ROW else None


def _caller() -> str:
    """With a digest of all the user's calls that led here: one line may hold two means."""
    frame: Any = sys._getframe(1)
    calls: list[tuple[str, object]] = []
    while frame:
        module = frame.f_globals.get("__name__", "")
        if calls and module.startswith("trainspeed."):
            break
        if not module.startswith(("torch.", "deepspeed.", __name__)):
            file = Path(frame.f_code.co_filename).name
            calls.append((f"{file}:{frame.f_lineno}", _columns(frame.f_code, frame.f_lasti)))
        frame = frame.f_back
    return f"{calls[0][0]} #{zlib.crc32(str(calls).encode()):08x}"


@functools.lru_cache(1024)
def _columns(code: CodeType, offset: int) -> tuple[int | None, ...]:
    return next(itertools.islice(code.co_positions(), offset // 2, None))[2:]


def _scaled(term: Addend, value: Tensor, factor: Any) -> tuple[Addend, Any]:
    """Also gives the factor without its graph: a count must not depend on the grad mode."""
    if not isinstance(factor, Tensor):
        return replace(term, value=value), factor
    nonlinear = (*term.nonlinear, factor) if factor.requires_grad else term.nonlinear
    return replace(term, value=value, nonlinear=nonlinear), factor.detach().reshape(())


def _negated(addends: list[Addend]) -> list[Addend]:
    return [replace(each, value=-each.value) for each in addends]


def _is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.dim() < 2 and value.numel() == 1
    return isinstance(value, (int, float))


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _all_scalars(tensors: list[Tensor]) -> bool:
    return bool(tensors) and all(tensor.dim() == 0 for tensor in tensors)


def _scalar(number: Any) -> Any:
    return number.reshape(()) if isinstance(number, Tensor) else number


def _may_be_one(divisor: Any) -> bool:
    return isinstance(divisor, Tensor) or divisor == 1


def _not_zero(divisor: Any, total: Any) -> Any:
    """A part with no label has the loss 0/0, whose gradient would be NaN."""
    if not isinstance(divisor, Tensor) and divisor:
        return divisor
    return divisor + ((total == 0) & (divisor == 0))


def _unless_empty(mean: Tensor, count: Tensor | float) -> Tensor:
    """The mean of nothing is NaN, and adds zero."""
    if isinstance(count, Tensor):
        return torch.where(count > 0, mean, 0)
    return mean if count else mean.nan_to_num(0)
