"""Times a script's steps and reads its numbers, without making it wait for its GPU."""

import time
from collections import deque
from typing import Any

import torch
from torch import Tensor

from trainspeed.script.inside.memory import Resident
from trainspeed.script.inside.orders import Report

_SEND_EVERY_S, _MEMORY_EVERY_S = 0.005, 0.25


def number(tensor: Tensor) -> Tensor | float:
    """A GPU's is on its way to the host, and is there by the end of the step."""
    tensor = local(tensor.detach())
    if tensor.is_cuda:
        return tensor.to("cpu", non_blocking=True)
    return float(tensor.view(1).tolist()[0])  # a profile would take item() for the script's own


def local(tensor: Any) -> Tensor:
    own: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return own


class Clock:
    def __init__(self, report: Report, resident: Resident) -> None:
        self._report, self._resident = report, resident
        self.device = torch.device("cpu")
        self._began: Any = None
        self._waiting: deque[tuple[Any, Any, dict[str, Any]]] = deque()
        self._send_at = self._memory_at = 0.0

    def restart(self) -> None:
        """The time since the last step ended counts for none."""
        self._began = self._mark()

    def end_step(self, step: dict[str, Any]) -> None:
        """Its "loss" and "tokens" are lists of `number`s to add up, or None."""
        ended, now = self._mark(), time.monotonic()
        self._waiting.append((ended if self._began is None else self._began, ended, step))
        self._began = ended
        if now >= self._memory_at:
            self._memory_at, step["memory_mb"] = now + _MEMORY_EVERY_S, self.peak_memory_mb()
        if now >= self._send_at:
            self._send_at = now + _SEND_EVERY_S
            self._send()

    def finish(self) -> None:
        if self._waiting and self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self._send()

    def peak_memory_mb(self) -> float | None:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 2**20
        return self._resident.peak_mb()

    def _mark(self) -> Any:
        if self.device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def _send(self) -> None:
        ready = []
        while self._waiting and (type(last := self._waiting[0][1]) is float or last.query()):
            began, ended, step = self._waiting.popleft()
            on_host = type(ended) is float
            step["seconds"] = ended - began if on_host else began.elapsed_time(ended) / 1000
            for name in ("loss", "tokens"):
                step[name] = sum(map(float, step[name])) if step[name] else None
            ready.append({"step": step})
        if ready:
            self._report.send(*ready)
