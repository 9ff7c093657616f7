"""Builds the model with the user's own steps, and settles a run's length in epochs."""

from dataclasses import replace

from torch.utils.data import IterableDataset

from trainspeed.config.optimizers import AdamW
from trainspeed.config.recipe_rules import unfit_for_a_step, unfit_for_turns
from trainspeed.config.resolve import ResolvedConfig
from trainspeed.errors import UsageError
from trainspeed.interfaces import Data, ModelSpec
from trainspeed.models import build_model
from trainspeed.models.lightning import TrainingStep, ValidationStep
from trainspeed.models.own_step import OwnStep
from trainspeed.trainer.build.inspect_model import size_of
from trainspeed.trainer.epochs import Epochs, LastBatch
from trainspeed.trainer.lightning_host import Host, defines


def epochs_of(resolved: ResolvedConfig, data: Data) -> Epochs:
    """A run that counts epochs ends each as a DataLoader does. Any other has whole batches."""
    config, batch = resolved.config, resolved.config.train.batch_size
    size = data.order.size if data.order else size_of(data.train)
    by_epoch = config.scheduler._target_ and config.scheduler.interval == "epoch"
    last: LastBatch = "short" if config.train.epochs or by_epoch or data.loader else "filled"
    if config.dataloader.drop_last or (data.loader and data.loader.drop_last):
        last = "dropped"
    if isinstance(data.train, IterableDataset):
        if config.dataloader.drop_last:
            raise UsageError("An iterable data set is never cut. Leave dataloader.drop_last out.")
        if last != "filled" and size and size % batch:
            other = "name the data set in place of the DataModule, and " * bool(data.loader)
            raise UsageError(
                f"An iterable data set gives whole batches only, and {batch:,} does not divide its "
                f"epoch of {size:,} samples. Use a batch size that does, or {other}count the run "
                "and its scheduler in steps."
            )
        last = "filled"
    if last != "filled" and size and size < batch:
        raise UsageError(
            f"An epoch has {size:,} samples, and a batch {batch:,}. Use train.batch_size={size}."
        )
    return Epochs(size, batch, last, resolved.start, resolved.position)


def with_length(resolved: ResolvedConfig, epochs: Epochs) -> ResolvedConfig:
    """With `train.epochs` turned into steps."""
    config, train = resolved.config, resolved.config.train
    if train.eval_every == "epoch":
        epochs.steps_for(1, "train.eval_every=epoch")
    if config.scheduler._target_ and config.scheduler.interval == "epoch":
        epochs.steps_for(1, "scheduler.interval=epoch")
    if not train.epochs:
        return resolved
    steps = epochs.steps_for(train.epochs, "train.epochs")
    if steps < resolved.start:
        raise UsageError(
            f"{resolved.start:,} steps are done, which is past train.epochs. Raise that."
        )
    if (switch_at := config.precision.switch_at) and switch_at >= steps:
        raise UsageError(f"precision.switch_at is not before the end, step {steps:,}. Lower it.")
    resolved = resolved.lasting(steps)
    if resolved.start < steps and not resolved.window:
        raise UsageError(
            f"measure.warmup={resolved.warmup} leaves none of the {steps:,} steps to time. "
            "Raise train.epochs or lower measure.warmup."
        )
    return resolved


def build_spec(resolved: ResolvedConfig, data: Data, rank: int = 0) -> ModelSpec:
    """The model, with the user's steps in place of its usual task."""
    config, train = resolved.config, resolved.config.train
    spec = build_model(config.model, data, train.loss)
    usual, module = spec.task, spec.module
    if train.turns:
        turns = [OwnStep(turn["step"], "train.turns", usual) for turn in train.turns]
        spec = replace(spec, task=turns[0], turns=turns)
    elif train.step:
        spec = replace(spec, task=OwnStep(train.step, "train.step", usual))
    elif defines(module, "training_step"):
        epochs, ranks = epochs_of(resolved, data), resolved.layout.degrees.data
        _refuse_misfits(resolved, spec, Host(module, train, epochs, rank, ranks, data.datamodule))
        task = TrainingStep(module, usual)
        spec = replace(spec, task=task, eval_task=ValidationStep(module, task, usual))
    if spec.task is not usual:
        spec = replace(spec, known=False, flops_per_sample=None)
    if train.eval_step:
        spec = replace(spec, eval_task=OwnStep(train.eval_step, "train.eval_step", usual))
    needs_logits = spec.task is not usual or spec.eval_task or config.metrics
    return replace(spec, head=None) if needs_logits else spec


def host_of(spec: ModelSpec) -> Host | None:
    """Of a module that is trained by its own training_step."""
    host: Host | None = spec.module.trainer if isinstance(spec.task, TrainingStep) else None  # type: ignore[assignment]
    return host


def _refuse_misfits(resolved: ResolvedConfig, spec: ModelSpec, host: Host) -> None:
    """What the rules would say, had they known the module."""
    config, name = resolved.config, type(spec.module).__name__
    train, parallel, manual = config.train, config.parallel, f"{name}'s manual optimization"
    if train.loss:
        raise UsageError(f"{name}.training_step computes the loss. Leave train.loss out.")
    if why := unfit_for_a_step(resolved, f"{name}.training_step"):
        raise UsageError(why)
    if parallel.name in ("deepspeed", "async_ps"):
        raise UsageError(
            f"parallel={parallel.name} makes its own update, which {name}'s optimizer and hooks "
            "would not see. Use parallel=zero1 or fsdp."
        )
    if not host.manual:
        return
    if why := unfit_for_turns(resolved, manual):
        raise UsageError(why)
    for asked, remedy in (
        (train.grad_accum > 1, "takes a batch whole. Use train.grad_accum=1"),
        (resolved.layout.engine == "fsdp", "needs whole weights. Use parallel=ddp or zero1"),
        (parallel.compress != "none", "is not compressed. Use parallel.compress=none"),
        (config.precision.master_weights, "updates no master weights. Use precision=amp_bf16"),
        (
            config.compile.name != "none" and not config.compile.per_block,
            "cannot be compiled as a whole. Use compile=none, or compile.per_block=true",
        ),
        (train.clip, "clips by itself. Call self.clip_gradients, and leave train.clip out"),
        (train.forward_only, "always trains. Leave train.forward_only out"),
        (not defines(spec.module, "configure_optimizers"), "needs configure_optimizers. Add it"),
    ):
        if asked:
            raise UsageError(f"{manual} {remedy}.")


def refuse_other_optimizer(resolved: ResolvedConfig, spec: ModelSpec) -> None:
    """Keys that the module's configure_optimizers would silently outrank."""
    config = resolved.config
    if not (host_of(spec) and defines(spec.module, "configure_optimizers")):
        return
    if config.optimizer != AdamW(fused=config.optimizer.fused) or config.scheduler._target_:
        raise UsageError(
            f"{type(spec.module).__name__}.configure_optimizers makes the optimizer and its "
            "scheduler. Leave out the optimizer and scheduler keys, and pass what it needs as "
            "arguments, such as +model.lr=0.01."
        )
