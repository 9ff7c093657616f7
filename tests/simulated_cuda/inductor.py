"""Inductor's Triton kernels: interpreted for their values, or with SIM_TRITON=build, built for
sm_90 and not run."""

import os

import numpy as np
import scipy.special
import torch
import triton
from torch._inductor.runtime import triton_compat, triton_helpers
from triton.backends.nvidia.driver import CudaUtils
from triton.language.extra import libdevice
from triton.runtime import interpreter

from simulated_cuda.device import launch, map_tensors, on_host

_H100 = {
    "max_shared_mem": 232448,
    "max_num_regs": 65536,
    "multiprocessor_count": 132,
    "warpSize": 32,
    "sm_clock_rate": 1980000,
    "mem_clock_rate": 2619000,
    "mem_bus_width": 5120,
}
_FORMATS = {
    "fp32": (torch.float32, np.uint32),
    "bf16": (torch.bfloat16, np.uint16),
    "fp16": (torch.float16, np.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, np.uint8),
    "fp8e5": (torch.float8_e5m2, np.uint8),
}
_LIBDEVICE = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log1p", "log2")},
    **{name: getattr(np, name) for name in ("sqrt", "tanh", "sin", "cos", "floor", "ceil")},
    "rsqrt": lambda x: x**-0.5,
    "erf": scipy.special.erf,
}
"""The interpreter has none of NVIDIA's library of functions."""


def install():
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    CudaUtils.__init__ = lambda self: None
    CudaUtils.get_device_properties = lambda self, index: _H100
    if os.environ.get("SIM_TRITON") == "build":
        for name in ("_make_launchers", "_dynamic_scale_rblock", "run"):
            setattr(CachingAutotuner, name, lambda *args, **kwargs: None)
        return
    CachingAutotuner.run = _interpreted(CachingAutotuner.run)
    # The interpreter would copy every argument to the host and back.
    interpreter.GridExecutor._init_args_hst = lambda self, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *args: None
    interpreter._convert_float = _convert_float
    interpreter.ReduceOps.generic_reduce = _with_maximum(interpreter.ReduceOps.generic_reduce)
    interpreter._patch_lang_tensor = _with_indices(interpreter._patch_lang_tensor)
    for name, function in _LIBDEVICE.items():
        for library in (libdevice, triton_compat.libdevice):
            setattr(library, name, _elementwise(function))


def _interpreted(run):
    def interpret(self, *args, **kwargs):
        sizes = self.configs[0].kwargs
        if "XBLOCK" in sizes:  # the interpreter is quickest with few, large programs
            sizes["XBLOCK"] = max(sizes["XBLOCK"], min(1024, self.size_hints["x"]))
        hosted = map_tensors(on_host, args)
        launch(lambda: run(self, *hosted, **kwargs))

    return interpret


def _with_indices(patch):
    """That of torch 2.11 calls int() on a vector of one element, which NumPy now refuses."""

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    return patched


def _with_maximum(generic):
    """The interpreter would take Inductor's own maximum one element at a time."""

    def reduce(self, operands):
        if self.combine_fn is triton_helpers.maximum:
            return self.min_max(operands[0], val_reduce_op=np.max)
        return generic(self, operands)

    return reduce


def _convert_float(bits, source, target, rounding):
    """The interpreter's own truncates where a GPU rounds, and works bit by bit."""
    raw = torch.from_numpy(np.ascontiguousarray(bits).reshape(-1).view(np.uint8).copy())
    dtype, holder = _FORMATS[target.name]
    converted = raw.view(_FORMATS[source.name][0]).to(dtype)
    return converted.view(torch.uint8).numpy().view(holder).reshape(bits.shape)


def _elementwise(function):
    def apply(x):
        values = function(x.handle.data).astype(x.handle.data.dtype)
        return triton.language.tensor(interpreter.TensorHandle(values, x.handle.dtype), x.type)

    return apply
