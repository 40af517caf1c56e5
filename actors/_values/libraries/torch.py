"""PyTorch's tensors. A tensor is sent as its dtype, its shape and its bytes, and arrives on the CPU."""

import ctypes
import math
from typing import Any

import torch

from actors._values.buffers import writable
from actors._values.formats import Format
from actors._values.mismatches import Unsendable, malformed

_ROW_LAYOUTS = (torch.sparse_csr, torch.sparse_bsr)
_COLUMN_LAYOUTS = (torch.sparse_csc, torch.sparse_bsc)


def _constant(cls: type) -> Format:
    """The format of `torch.float32`, `torch.strided` and the like."""
    constants = {str(each): each for each in vars(torch).values() if type(each) is cls}
    return Format(cls.__name__, cls, lambda value: (str(value),), constants.__getitem__)


def _split_tensor(tensor: Any) -> tuple[Any, ...]:
    if tensor.is_nested or tensor.is_mkldnn:
        raise Unsendable("a nested or MKL-DNN tensor")
    kind, *parts = _split_data(tensor.detach() if tensor.is_meta else tensor.detach().cpu())
    return kind, tensor.requires_grad, *parts


def _split_data(tensor: Any) -> tuple[Any, ...]:
    shape, layout = list(tensor.shape), tensor.layout
    if tensor.is_meta:
        return "meta", shape, tensor.dtype
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        return "quantized", tensor.int_repr(), tensor.q_scale(), tensor.q_zero_point()
    if tensor.is_quantized:
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return "channels", tensor.int_repr(), scales, zero_points, tensor.q_per_channel_axis()
    if layout == torch.sparse_coo:
        return "coo", tensor._indices(), tensor._values(), shape, tensor.is_coalesced()
    if layout in _ROW_LAYOUTS:
        return "compressed", tensor.crow_indices(), tensor.col_indices(), tensor.values(), shape, layout
    if layout in _COLUMN_LAYOUTS:
        return "compressed", tensor.ccol_indices(), tensor.row_indices(), tensor.values(), shape, layout
    return "dense", shape, tensor.dtype, _bytes_of(tensor.resolve_conj().resolve_neg().contiguous())


def _bytes_of(tensor: Any) -> memoryview:
    # `tensor.numpy()` would need NumPy, which also lacks some of the dtypes.
    if not tensor.nbytes:
        return memoryview(b"")
    memory: Any = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")


def _join_dense(shape: list[int], dtype: Any, data: memoryview) -> Any:
    if math.prod(shape) * dtype.itemsize != len(data):
        raise malformed("a tensor's size does not match its data")
    if not data:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(writable(data), dtype=dtype).reshape(shape).detach()


def _join_coo(indices: Any, values: Any, shape: list[int], is_coalesced: bool) -> Any:
    return torch.sparse_coo_tensor(
        indices, values, shape, device="cpu", is_coalesced=is_coalesced, check_invariants=True
    )


def _join_compressed(compressed: Any, plain: Any, values: Any, shape: list[int], layout: Any) -> Any:
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, device="cpu", check_invariants=True
    )


_JOINS: dict[str, Any] = {
    "dense": _join_dense,
    "coo": _join_coo,
    "compressed": _join_compressed,
    "quantized": torch._make_per_tensor_quantized_tensor,
    "channels": torch._make_per_channel_quantized_tensor,
    "meta": lambda shape, dtype: torch.empty(shape, dtype=dtype, device="meta"),
}


def _join_tensor(kind: str, requires_grad: bool, *parts: Any) -> Any:
    return _JOINS[kind](*parts).requires_grad_(requires_grad)


def _join_parameter(kind: str, requires_grad: bool, *parts: Any) -> Any:
    return torch.nn.Parameter(_JOINS[kind](*parts), requires_grad)


def _result(cls: type) -> Format:
    """The format of the tuple that a function such as `torch.topk` returns."""
    return Format(f"return_types.{cls.__name__}", cls, lambda value: (list(value),), cls)


FORMATS = (
    Format("Tensor", torch.Tensor, _split_tensor, _join_tensor),
    Format("Parameter", torch.nn.Parameter, _split_tensor, _join_parameter),
    Format("Size", torch.Size, lambda size: (list(size),), torch.Size),
    Format("device", torch.device, lambda device: (str(device),), torch.device),
    *map(_constant, (torch.dtype, torch.layout)),
    *map(_result, torch.return_types.all_return_types),
)
