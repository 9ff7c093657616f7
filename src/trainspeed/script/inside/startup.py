"""Sets the hooks, each once the script imports the library that it is for."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from trainspeed.script.inside import redirect, seeding
from trainspeed.script.inside.memory import LIBRARIES, Resident
from trainspeed.script.inside.orders import TORCH_IMPORTED, Orders

Hook = Callable[[Any], object]


class _AfterImport:
    """A finder that finds nothing itself."""

    def __init__(self, hooks: dict[str, Hook], resident: Resident) -> None:
        self._hooks, self._resident = hooks, resident

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (hook := self._hooks.pop(name, None)) is None:
            return None
        spec = importlib.util.find_spec(name)
        self._hooks[name] = hook  # a library may only be asking whether it is installed
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                with self._resident.leaving_out():
                    execute(module)
                    if due := self._hooks.pop(module.__name__, None):
                        due(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


def install() -> None:
    orders = Orders.given()
    mirror = redirect.install(orders.mirror, orders.writable) if orders.mirror else None
    resident = Resident()
    os.register_at_fork(after_in_child=resident.reset)
    hooks: dict[str, Hook] = dict.fromkeys(LIBRARIES, lambda library: None)
    hooks["torch"] = lambda torch: _hook_torch(orders, mirror, resident)
    if orders.steps is not None:
        hooks |= {"wandb": _silence_wandb, "mlflow": functools.partial(_confine_mlflow, orders)}
    if orders.parity:
        seeding.seed_python()
        hooks["numpy.random"] = seeding.seed_numpy
    for name in [name for name in hooks if name in sys.modules]:
        hooks.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(hooks, resident))


def _hook_torch(orders: Orders, mirror: redirect.Mirror | None, resident: Resident) -> None:
    from trainspeed.script.inside import patches

    Path(orders.folder, TORCH_IMPORTED).touch()
    patches.install(orders, mirror, resident)


def _silence_wandb(wandb: Any) -> None:
    """`wandb.init(mode="online")` outranks the variable WANDB_MODE."""
    init = wandb.init

    @functools.wraps(init)
    def disabled(*args: Any, **options: Any) -> Any:
        run = init(*args, **options | {"mode": "disabled"})
        wandb.init = disabled
        return run

    wandb.init, wandb.login = disabled, lambda *args, **options: True


def _confine_mlflow(orders: Orders, mlflow: Any) -> None:
    address = os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{orders.folder}/mlflow.db"
    mlflow.set_tracking_uri(address)
    mlflow.set_tracking_uri = lambda uri: None
