"""Contenders that train side by side, and take turns every few steps.

A shared machine's speed changes from one second to the next. Turns of a fraction of a second give
every contender the same weather. Only one runs at a time, and its clock stands still in between.
"""

import contextlib
import os
import random
import socket
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path

import torch.distributed as dist

TURNS = 10
_SETTLE_S = 0.01
"""OpenMP's threads spin for a while after their last work."""

Contender = Callable[[str], Future[float]]
"""Starts to train. It must call `Baton(address).wait()` before each turn and after the last."""


class Baton:
    def __init__(self, address: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(address)

    def wait(self) -> None:
        with contextlib.suppress(ConnectionError):  # another contender has failed
            self._socket.sendall(b".")
            self._socket.recv(1)


class TakeTurns:
    """A callback for trainspeed."""

    def __init__(self, address: str, every: int, warmup: int) -> None:
        self.every, self._warmup = every, warmup
        self._baton = Baton(address) if os.environ.get("RANK", "0") == "0" else None

    def on_start(self, run) -> None:
        # A rank that waits in NCCL keeps a kernel spinning, which takes the others' GPU time.
        self._idle = dist.new_group(backend="gloo") if run.world_size > 1 else None

    def on_step(self, run) -> None:
        if self._baton and run.step >= self._warmup:
            self._baton.wait()
        if self._idle:
            dist.barrier(self._idle)


def relay(contenders: Mapping[str, Contender], rounds: int) -> dict[str, list[float]]:
    """Each contender's figure in each round, which trains every model anew."""
    figures = [turn_seconds(contenders, seed)[1] for seed in range(rounds)]
    return {name: [each[name] for each in figures] for name in contenders}


def turn_seconds(
    contenders: Mapping[str, Contender], seed: int = 0
) -> tuple[dict[str, list[float]], dict[str, float]]:
    """One round: how long each turn took by this process's clock, and each contender's figure."""
    shuffler = random.Random(seed)
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as sockets:
        results, batons = {}, {}
        for name in shuffler.sample(list(contenders), len(contenders)):
            address = str(Path(folder, str(len(batons))))
            listener = sockets.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(address)
            listener.listen()
            results[name] = contenders[name](address)
            batons[name] = sockets.enter_context(_warmed_up(listener, results[name]))
        for _ in range(TURNS):
            for name in shuffler.sample(list(batons), len(batons)):
                time.sleep(_SETTLE_S)
                began = time.perf_counter()
                batons[name].sendall(b".")
                _handed_back(batons[name], results[name])
                seconds[name].append(time.perf_counter() - began)
    return seconds, {name: result.result() for name, result in results.items()}


def _warmed_up(listener: socket.socket, result: Future[float]) -> socket.socket:
    listener.settimeout(0.1)
    while not result.done():
        with contextlib.suppress(TimeoutError):
            baton = listener.accept()[0]
            if _handed_back(baton, result):
                return baton
    raise RuntimeError(f"A contender gave {result.result()} without taking a turn.")


def _handed_back(baton: socket.socket, result: Future[float]) -> bool:
    """A contender that fails may leave its end open, so its result is watched too."""
    baton.settimeout(1)
    while not result.done():
        with contextlib.suppress(TimeoutError):
            return bool(baton.recv(1))
    result.result()
    return False
