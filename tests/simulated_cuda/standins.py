"""Kernels that the CPU lacks, or that take other arguments there."""

import torch

from simulated_cuda.device import map_tensors, tensors_in

aten = torch.ops.aten


def _accumulating_in_fp32(operator):
    """As tensor cores do. A CPU without 16-bit units would also be slow."""

    def run(*args, **kwargs):
        dtype, *others = {tensor.dtype for tensor in tensors_in(args)}
        if others:
            raise RuntimeError(f"{operator} expected one dtype, but got {dtype} and {others[0]}")
        if dtype.itemsize != 2:
            return operator(*args, **kwargs)
        wide = operator(*map_tensors(torch.Tensor.float, args), **kwargs)
        return map_tensors(lambda tensor: tensor.to(dtype), wide)

    return run


def _fused_sgd(*lists, **settings):
    """In fp32, as a GPU's. Before torch 2.14, the CPU's kernel is wrong for 16-bit weights."""
    wide = map_tensors(torch.Tensor.float, lists)
    aten._fused_sgd_(*wide, **settings)
    for tensor, result in zip(tensors_in(lists), tensors_in(wide), strict=True):
        tensor.copy_(result)


def _mm_to(a, b, out_dtype):
    return (a.float() @ b.float()).to(out_dtype)


def _addmm_to(start, a, b, out_dtype, **factors):
    return torch.addmm(start.float(), a.float(), b.float(), **factors).to(out_dtype)


def _scaled_mm(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, fast=False):
    if a.shape[1] % 16 or b.shape[1] % 16 or a.stride(1) != 1 or b.stride(0) != 1:
        raise RuntimeError("cuBLASLt takes only a row-major times a column-major matrix, by 16s")
    product = (a.float() * scale_a) @ (b.float() * scale_b)
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)


def _widening(softmax):
    return lambda x, dim, half_to_float: softmax(x.float() if half_to_float else x, dim, False)


def _narrowing(backward):
    return lambda g, output, dim, dtype: backward(g, output, dim, g.dtype).to(dtype)


def _cudnn_batch_norm(*args):
    return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)


def _cudnn_batch_norm_backward(x, g, weight, running_mean, running_var, mean, invstd, eps, reserve):
    statistics = running_mean, running_var, mean, invstd
    return aten.native_batch_norm_backward(g, x, weight, *statistics, True, eps, [True] * 3)


# The pieces of SyncBatchNorm.


def _all_but_channels(x):
    return [dim for dim in range(x.dim()) if dim != 1]


def _by_channel(values, x):
    return values.view(-1, *[1] * (x.dim() - 2))


def _stats(x, eps):
    variance, mean = torch.var_mean(x.float(), _all_but_channels(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _gather_stats(x, means, invstds, running_mean, running_var, momentum, eps, counts):
    total = counts.float().sum()
    shares = (counts / total).unsqueeze(1)
    mean = (means * shares).sum(0)
    variance = ((invstds**-2 - eps + (means - mean) ** 2) * shares).sum(0)
    if running_mean is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_var.lerp_((variance * total / (total - 1)).to(running_var.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalise(x, weight, bias, mean, invstd, eps):
    y = (x - _by_channel(mean, x)) * _by_channel(invstd if weight is None else invstd * weight, x)
    return (y if bias is None else y + _by_channel(bias, x)).to(x.dtype)


def _backward_reduce(g, x, mean, invstd, weight, *wanted):
    dims, dtype = _all_but_channels(x), mean.dtype if weight is None else weight.dtype
    total, centred = g.float().sum(dims), (g * (x - _by_channel(mean, x))).sum(dims)
    return total, centred, (centred * invstd).to(dtype), total.to(dtype)


def _backward_normalise(g, x, mean, invstd, weight, total, centred, counts):
    count = counts.sum()
    along_x = (x - _by_channel(mean, x)) * _by_channel(invstd**2 * centred / count, x)
    gain = _by_channel(invstd if weight is None else invstd * weight, x)
    return ((g - _by_channel(total / count, x) - along_x) * gain).to(x.dtype)


KERNELS = {
    **{
        name: _accumulating_in_fp32(getattr(aten, name).default)
        for name in ("mm", "addmm", "bmm", "convolution", "convolution_backward")
    },
    "_fused_sgd_": _fused_sgd,
    "_fused_sgd_.tensor_lr": _fused_sgd,
    "mm.dtype": _mm_to,
    "bmm.dtype": _mm_to,
    "addmm.dtype": _addmm_to,
    "_scaled_mm": _scaled_mm,
    "_softmax": _widening(aten._softmax),
    "_log_softmax": _widening(aten._log_softmax),
    "_softmax_backward_data": _narrowing(aten._softmax_backward_data),
    "_log_softmax_backward_data": _narrowing(aten._log_softmax_backward_data),
    "cudnn_batch_norm": _cudnn_batch_norm,
    "cudnn_batch_norm_backward": _cudnn_batch_norm_backward,
    "batch_norm_stats": _stats,
    "batch_norm_gather_stats_with_counts": _gather_stats,
    "batch_norm_elemt": _normalise,
    "batch_norm_backward_reduce": _backward_reduce,
    "batch_norm_backward_elemt": _backward_normalise,
}
