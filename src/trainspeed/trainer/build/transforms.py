"""From a freshly built model to its stepper. The order of the transforms is set here, once."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar, cast

from torch import OutOfMemoryError, Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainspeed.config.layout import FEW_SAMPLES
from trainspeed.config.models import DecoderConfig
from trainspeed.config.precision import Precision
from trainspeed.config.resolve import ResolvedConfig
from trainspeed.config.schema import Config
from trainspeed.data.loaders.sampler import mix
from trainspeed.errors import UsageError
from trainspeed.interfaces import Batch, Data, ModelSpec, Stepper
from trainspeed.parallel import (
    expert,
    fsdp,
    tensor,
)
from trainspeed.parallel.pipeline_stages import Stage
from trainspeed.parallel.process_groups import Mesh
from trainspeed.parallel.sync_batch_norm import synchronise_norms
from trainspeed.trainer.activation_checkpointing import recompute
from trainspeed.trainer.build.chunked_loss import confirm, wanted_head
from trainspeed.trainer.build.inspect_model import ModelInspection
from trainspeed.trainer.build.parameter_groups import Sorting
from trainspeed.trainer.build.recipe import host_of
from trainspeed.trainer.build.stepper import make_stepper
from trainspeed.trainer.compile import compile_in_place
from trainspeed.trainer.device import Device
from trainspeed.trainer.epochs import Epochs
from trainspeed.trainer.extra_state import from_bytes, to_bytes
from trainspeed.trainer.fake_flops import count_by_shapes
from trainspeed.trainer.flops import count_flops
from trainspeed.trainer.fp8 import use_fp8
from trainspeed.trainer.frozen_base import narrow_frozen_base
from trainspeed.trainer.gradient_hooks import GradientHooks
from trainspeed.trainer.inspection.dry_run import materialise, untouched
from trainspeed.trainer.inspection.traits import Traits
from trainspeed.trainer.loss.chunked_head import ChunkedHead
from trainspeed.trainer.loss.splitting import Split
from trainspeed.trainer.objective import DTYPES, Objective
from trainspeed.trainer.private_apis import BatchNorm
from trainspeed.trainer.profiler import Phases
from trainspeed.trainer.pytree import map_tensors
from trainspeed.trainer.recurrent_autocast import keep_recurrent_layers_wide
from trainspeed.trainer.step import bytes_held
from trainspeed.trainer.turns import Loss
from trainspeed.trainer.weight_files import load_weights

T = TypeVar("T")


def settle_weights(spec: ModelSpec, config: Config, micro_batch: Any, device: Device) -> None:
    module = spec.module
    if config.train.forward_only:
        module.eval()
    if any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        materialise(
            module, device, lambda: _beside(module, partial(spec.task, module), micro_batch)
        )
    if config.train.weights and not config.parallel.meta_init:
        load_weights(module, config.train.weights)


def _beside(module: nn.Module, run: Callable[[Any], T], micro_batch: Any) -> T:
    """A pass over a copy of `part`, where the model is. A CPU lacks the other back ends."""
    place = next(module.parameters()).device
    on_host = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH])
    with on_host if place.type == "cpu" else nullcontext():
        return run(map_tensors(lambda tensor: tensor.to(place, copy=True), micro_batch))


@dataclass
class Transforms:
    resolved: ResolvedConfig
    spec: ModelSpec
    objective: Objective
    data: Data
    mesh: Mesh
    device: Device
    phases: Phases
    first: Batch
    gpus: tuple[int, ...]
    note: Callable[[str], None]
    epochs: Epochs
    held_out: Batch
    """One such as evaluation takes."""
    checking: bool
    """This is a parity check, whose plain SGD takes the place of a module's own optimizers."""
    traits: Traits = field(default_factory=Traits)
    losses: list[Loss] = field(default_factory=list)
    """Of each turn."""

    def apply(self) -> tuple[Stepper, float | None, dict[str, Any]]:
        """Gives the stepper, the FLOPs of a sample, and facts about what was done."""
        config, degrees = self.resolved.config, self.resolved.layout.degrees
        facts: dict[str, Any] = {
            "parameters": sum(map(Tensor.numel, self.spec.module.parameters()))
        }
        hooks = GradientHooks(self.objective.tensors())
        sorting = Sorting(config, self.spec, self.objective)
        facts |= {"muon_weights": len(sorting.matrices)} if sorting.matrices else {}
        self._examine()
        self._adapt_layers()
        masters = self._cast()
        if head := wanted_head(self.resolved, self.spec, self.first.micro_batches[0]):
            self.objective.head = ChunkedHead(head)
        # A cut model does not show all its FLOPs, and one that is to be sharded may not fit yet.
        cut = degrees.data < degrees.ranks or degrees.expert > 1
        flops = self._flops(by_shapes=True) if cut else None
        root, blocks = self._cut()
        if config.precision.name == "fp8":
            facts |= self._use_fp8(root, blocks)
        # torch's layer takes the place of the old one, so it must come before any sharding.
        facts["sync_batch_norm"] = self._synchronise_norms()
        self._place(root, blocks, masters)
        facts["chunked_loss"] = self._confirm_chunks()
        flops = flops if cut else self._flops()
        if config.train.activation_checkpointing:
            recompute(blocks, config.train.activation_checkpointing == "selective")
        if config.compile.name != "none":
            compile_in_place(self.objective, root, blocks, config.compile)
        stepper, facts["fused_optimizer"] = make_stepper(self, root, masters, hooks, sorting)
        return stepper, flops, facts

    def _examine(self) -> None:
        objective, train = self.objective, self.resolved.config.train

        def place(micro_batch: Any) -> Any:
            if self.device.has_room_for(2 * bytes_held(objective.parameters())):
                objective.to(self.device.torch)
            return _beside(objective, lambda moved: moved, micro_batch)

        context = self.resolved, self.spec, objective, self.data, self.mesh, self.device
        inspection = ModelInspection(*context, self.first, self.held_out, place, self.note)
        self.traits, self.losses = inspection.run(self._manual)
        if train.checkpoint_every and not self.spec.known:
            from_bytes(
                to_bytes(objective.extra_state()[0])
            )  # or a resume would be the first to fail

    def _adapt_layers(self) -> None:
        module, layout = self.spec.module, self.resolved.layout
        bf16 = any(p.autocast and p.compute == "bf16" for p in self.resolved.precisions)
        if bf16 and layout.gpus and keep_recurrent_layers_wide(module, self.device.torch.type):
            self.note(
                "Recurrent layers run in fp32, since torch's bf16 autocast would run them in fp16 "
                "with no loss scaling. precision=amp_fp16 runs them in 16 bits, and scales."
            )
        tables = [m for m in module.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag))]
        if self._flattens or (layout.gpus and layout.engine == "ddp"):
            for table in (table for table in tables if table.sparse):
                table.sparse = False
                self.note("This strategy sends no sparse gradients, so the embeddings' are dense.")

    def _synchronise_norms(self) -> bool:
        config, module = self.resolved.config, self.spec.module
        asked = config.parallel.sync_batch_norm
        norms = [layer for layer in module.modules() if isinstance(layer, BatchNorm)]
        if asked is True and not norms:
            raise UsageError("This model has no BatchNorm. Use parallel.sync_batch_norm=false.")
        if not (asked and any(layer.training for layer in norms)):
            return False
        if config.compile.name == "script" or self.traits.routed:
            why = "a model that may skip a layer" if self.traits.routed else "TorchScript"
            raise UsageError(
                f"BatchNorm cannot be taken over all ranks in {why}. Give each rank "
                f"{FEW_SAMPLES} samples or more, or use parallel.sync_batch_norm=false."
            )
        synchronise_norms(module, self.mesh.data, self.resolved.layout.gpus > 0)
        return True

    def _cast(self) -> dict[nn.Parameter, Tensor]:
        narrow_frozen_base(self.spec, self.resolved)
        if self.objective.channels_last and not self._flattens:
            self.objective.lay_weights_channels_last()
        if self.objective.precision.weights != "fp32":
            layers, engine = self.objective.module.modules(), self.resolved.layout.engine
            # DeepSpeed narrows BatchNorm's weights too, and FSDP none that it leaves whole.
            self.objective.mixes_formats = (
                self.objective.has_wide_buffers()
                or (engine == "deepspeed" and any(isinstance(m, BatchNorm) for m in layers))
                or (engine == "fsdp" and bool(self.traits.written))
            )
        return {} if self._casts_later else self.objective.cast_weights()

    @property
    def _manual(self) -> bool:
        """A pass of the module is a whole step, so there can be no dry run of it."""
        return bool((host := host_of(self.spec)) and host.manual)

    @property
    def _flattens(self) -> bool:
        return self.resolved.layout.engine in ("fsdp", "deepspeed")

    @property
    def _casts_later(self) -> bool:
        """The engine keeps the master weights itself."""
        return self._flattens and self.objective.precision.master_weights

    def _cut(self) -> tuple[nn.Module, list[nn.Module]]:
        """Gives the module that this rank runs, and its blocks."""
        degrees, module = self.resolved.layout.degrees, self.spec.module
        styles = tensor.tensor_plan(module, degrees.tensor) if degrees.tensor > 1 else {}
        root: nn.Module = self.objective
        if degrees.pipeline > 1:
            index = self.mesh.place("pipeline")
            root = Stage(self.objective, self.spec.blocks, index, degrees.pipeline)
        if styles:
            tensor.split_layers(styles, self.mesh)
        if degrees.expert > 1:
            expert.spread_experts(module, self.mesh)
        held = set(root.modules())
        return root, [block for block in self.spec.blocks if block in held]

    def _use_fp8(self, root: nn.Module, blocks: list[nn.Module]) -> dict[str, Any]:
        if emulate := not self.device.has_fp8:
            self.note(
                "This device has no fp8 units, so fp8 is emulated: it rounds as the real thing "
                "does, and is slower than precision=amp."
            )
        return {"fp8_layers": use_fp8(root, blocks, emulate), "fp8_emulated": emulate}

    def _place(self, root: nn.Module, blocks: list[nn.Module], masters: dict[Any, Tensor]) -> None:
        config, device = self.resolved.config, self.device.torch
        if self.resolved.layout.engine != "fsdp":
            root.to(device)
            held = set(root.parameters())
            for weight in list(masters):
                master = masters.pop(weight)
                if weight in held:
                    masters[weight] = master.to(device)
            return
        loose = [self.spec.blocks[number] for number in self.traits.loose_blocks]
        if loose := [block for block in loose if block in blocks]:
            self.note(
                f"FSDP gathers {len(loose)} of the {len(blocks)} blocks for the whole step, since "
                "the model may skip them, or uses their weights without calling them."
            )
        if self.traits.routed and not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
            raise UsageError(
                "This model may use other parameters for other samples, which this version of "
                "FSDP does not take. Upgrade torch, or use parallel=zero1."
            )
        written = {
            w for name, w in self.objective.named_parameters() if name in self.traits.written
        }
        units, whole = [b for b in blocks if b not in loose], fsdp.kept_whole(root, written)
        gathered = DTYPES.get(self.resolved.autocast_format or "")
        fsdp.shard(root, units, whole, self.mesh, config.parallel, config.precision, gathered)
        if config.parallel.meta_init:
            fsdp.allocate(root, device, config.parallel.offload)
            if config.train.weights:
                load_weights(self.spec.module, config.train.weights)
            else:
                fsdp.initialise(self.spec.module, mix(config.seed, self.mesh.place("shard")))

    def _confirm_chunks(self) -> bool:
        objective = self.objective

        def loss(micro_batch: Any) -> Tensor:
            with untouched(objective, self.device), ExitStack() as stack:
                stack.callback(fsdp.reshard, objective)
                return cast(Tensor, _beside(objective, objective, micro_batch))

        confirm(objective, self.resolved, self.first.micro_batches[0], loss)
        if objective.head and self.mesh.degrees.tensor > 1:
            objective.head.chunking.ranks = self.mesh.along("tensor")
        return objective.head is not None

    def _flops(self, by_shapes: bool = False) -> float | None:
        config, formula = self.resolved.config, self.spec.flops_per_sample
        if formula and not config.train.forward_only:
            return formula
        if formula and isinstance(config.model, DecoderConfig):
            return formula / 3
        if not config.measure.mfu or "flops" in (self.first.counts or {}):
            return None
        if self._manual:
            self.note("There is no MFU, since manual optimization cannot be counted in a dry run.")
            return None
        objective, backward = self.objective, not config.train.forward_only
        settings = objective.precision, objective.split, objective.mixes_formats
        objective.split = Split()
        if self._casts_later and not isinstance(objective, FSDPModule):
            objective.precision, objective.mixes_formats = Precision(), False
        lean = bool(config.train.activation_checkpointing) or config.parallel.name == "dp"
        lean |= not backward
        count = partial(count_flops, objective, backward=backward, lean=lean)
        count = partial(count_by_shapes, objective, self.device, backward) if by_shapes else count
        try:
            with untouched(objective, self.device), ExitStack() as stack:
                stack.callback(fsdp.reshard, objective)
                stack.callback(setattr, objective, "task", objective.task)
                total = 0.0
                for task in self.spec.turns or [objective.task]:
                    objective.task = task
                    total += _beside(objective, count, self.first.micro_batches[0])
                return total / self.resolved.micro_batch_size or None
        except UsageError:
            raise
        except Exception as error:  # if the fault is the model's own, the first step will show it
            if isinstance(error, OutOfMemoryError) and isinstance(objective, FSDPModule):
                raise  # FSDP cannot go on from half a pass
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            self.note(f"There is no MFU, since the FLOPs could not be counted ({cause}).")
            return None
        finally:
            objective.zero_grad()
            objective.precision, objective.split, objective.mixes_formats = settings
