"""Compiles a model in place, so that its parameters keep their names."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from trainspeed.config.schema import Compile
from trainspeed.errors import UsageError
from trainspeed.trainer.objective import Objective
from trainspeed.trainer.private_apis import keep_headers_in_compile_cache


def compile_in_place(
    objective: Objective, root: nn.Module, blocks: Sequence[nn.Module], config: Compile
) -> None:
    """`root` is the objective, or this rank's pipeline stage."""
    if config.name == "script":
        objective.module = _scripted(objective.module)
    elif config.name == "inductor":
        if config.per_block and not blocks:
            raise UsageError("This model names no blocks. Use compile.per_block=false.")
        keep_headers_in_compile_cache()
        options: dict[str, Any] = {
            "dynamic": None if config.dynamic == "auto" else config.dynamic,
            "fullgraph": config.fullgraph,
        }
        # Compiled code would hide the loss from what watches its reductions.
        watched = objective.split.by == "terms" or objective.split.logs_counts
        apart = config.per_block or root is not objective or isinstance(root, FSDPModule)
        if objective.head:
            # How many rows have a label may differ in every step.
            objective.head.chunking.step = torch.compile(objective.head.chunking.step)
        elif apart:
            objective.task = objective.task.compiled(partial(torch.compile, **options))
        if root is objective and (watched or objective.head):
            root = objective.module
        for module in blocks if config.per_block else [root]:
            module.compile(mode=config.mode, **options)


def _scripted(module: nn.Module) -> nn.Module:
    try:
        scripted: nn.Module = torch.jit.script(module)
    except Exception as error:  # TorchScript's refusals share no base class
        cause = "\n".join(str(error).strip().splitlines()[:12])
        raise UsageError(
            f"TorchScript cannot compile this model. Use compile=inductor.\n{cause}"
        ) from None
    return scripted
