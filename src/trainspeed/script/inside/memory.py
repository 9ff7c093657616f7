"""What a script adds to its resident set, whether its libraries were loaded before it or by it."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PRELOADED = {
    "torchvision": "torchvision",
    "timm": "timm",
    "transformers": "transformers.modeling_utils",
    "accelerate": "accelerate",
    "lightning": "lightning",
    "pytorch_lightning": "pytorch_lightning",
    "pandas": "pandas",
    "datasets": "datasets",
    "hydra": "hydra",
    "wandb": "wandb",
}
"""Libraries that are slow to import, and start no thread as they do."""
INDUCTOR = "torch._inductor.compile_fx"
LIBRARIES = {"torch", "torch._dynamo", INDUCTOR, *PRELOADED, *PRELOADED.values()}
"""A forked trial finds them loaded, so their memory counts in no run."""


class Resident:
    def __init__(self) -> None:
        self._importing = False
        self.reset()

    def reset(self) -> None:
        self._not_own_mb, self._peak_mb = _status_mb("VmRSS"), 0.0

    @contextmanager
    def leaving_out(self) -> Iterator[None]:
        outer, self._importing, before = self._importing, True, _status_mb("VmRSS")
        try:
            yield
        finally:
            self._importing = outer
            self._not_own_mb += 0 if outer else _status_mb("VmRSS") - before

    def peak_mb(self) -> float | None:
        self._peak_mb = max(self._peak_mb, _status_mb("VmHWM") - self._not_own_mb)
        return self._peak_mb if sys.platform == "linux" else None


def _status_mb(field: str) -> float:
    if sys.platform != "linux":
        return 0.0
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
