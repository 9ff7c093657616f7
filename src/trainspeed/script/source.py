"""What a script's command and its text tell before it runs."""

import ast
import os
import re
import shutil
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainspeed.config.resolve import ResolvedConfig
from trainspeed.protocol import RunScript
from trainspeed.script.inside.memory import INDUCTOR, PRELOADED

_SETS_VARIABLES = re.compile(rb"environ(\[[^]]*\]\s*=[^=]|\.(setdefault|update))|putenv|dotenv")


def python_file(command: Sequence[str]) -> Path | None:
    """The file of `python FILE ...`, where that Python is this one."""
    found, own = Path(shutil.which(command[0]) or "/").absolute(), Path(sys.executable)
    if found.parent != own.parent or not found.samefile(own) or len(command) < 2:
        return None
    return file if (file := Path(command[1])).suffix == ".py" and file.is_file() else None


def may_fork(command: Sequence[str]) -> bool:
    """Whether it would run the same in a process that has imported torch already.

    Not so if it sets variables that libraries read as they load, or has a module of a known name.
    """
    if (file := python_file(command)) is None:
        return False
    beside = file.resolve().parent
    own = {
        path.stem
        for path in (*beside.glob("*.py"), *(p.parent for p in beside.glob("*/__init__.py")))
    }
    texts = (
        path.read_bytes()
        for path in (file, *beside.glob("*.py"))
        if path.stem in {file.stem, *_imports(file)}
    )
    if not _imports(file) & {"torch", *PRELOADED}:  # then only its own process can tell
        return False
    return own.isdisjoint(sys.modules) and not any(map(_SETS_VARIABLES.search, texts))


def script_job(
    resolved: ResolvedConfig, folder: Path, parity: dict[str, Any] | None = None
) -> RunScript:
    file = python_file(resolved.config.script.words(resolved.config.vars))
    names = _imports(file) & PRELOADED.keys() if file else set()
    if resolved.layout.gpus:  # the others may start CUDA as they load, which spoils a fork
        names &= {"torchvision", "timm", "pandas", "hydra", "wandb"}
    imports = [PRELOADED[name] for name in sorted(names)]
    imports += [INDUCTOR] * (resolved.config.compile.name != "none")
    return RunScript(resolved, folder, tuple(imports), parity)


def named_files(command: Sequence[str]) -> list[str]:
    """The code and settings that the command names, which a resumed sweep must find unchanged."""
    paths = (Path(word.rpartition("=")[2]) for word in command)
    kinds = (".py", ".sh", ".yaml", ".yml", ".json", ".toml")
    return [str(path.resolve()) for path in paths if path.suffix in kinds and os.path.isfile(path)]  # noqa: PTH113


def _imports(file: Path) -> set[str]:
    names = set()
    with suppress(SyntaxError, ValueError):  # Python will say so itself
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names |= {each.name for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                names.add(node.module or "")
    return {name.partition(".")[0] for name in names}
