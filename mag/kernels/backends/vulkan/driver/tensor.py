"""Vulkan's memory as torch tensors, which is how the engine holds tables, pools and results.

Views, copies and fills stay on the device. Any other operation waits for the queue, and then runs
on a copy in the host's memory.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

import torch

from mag.kernels.backends.vulkan.driver.gpu import GpuContext, Location
from mag.kernels.backends.vulkan.driver.memory import Where

aten = torch.ops.aten


class DeviceTensor(torch.Tensor):
    """Torch takes it for a CPU's. Its `data_ptr` is the address that kernels use."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _origin: Location
    _outline: torch.Tensor  # the same view, with no memory

    def __new__(cls, origin: Location, outline: torch.Tensor) -> Self:
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, outline.shape, outline.stride(), outline.storage_offset(), dtype=outline.dtype
        )
        tensor._origin, tensor._outline = origin, outline
        return tensor

    def __init__(self, origin: Location, outline: torch.Tensor) -> None:
        """All is done in `__new__`."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"DeviceTensor({list(self.shape)}, {self.dtype})"

    @property
    def place(self) -> Location:
        return self._origin.plus(int(self._outline.storage_offset()) * self.itemsize)

    @property
    def gpu(self) -> GpuContext:
        return self._origin.owner.gpu

    def data_ptr(self) -> int:
        return self.place.address

    def cpu(self, *options: Any, **more: Any) -> torch.Tensor:
        return self._fetched(wait=True)

    def tolist(self) -> Any:
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, DeviceTensor):
            if (result := first._in_place(func, args[1:], kwargs)) is not NotImplemented:
                return result
            if func._schema.is_mutable:
                span = first._span().cpu()
                func(span.as_strided(first.shape, first.stride()), *_on_host(args[1:]), **kwargs)
                first._span().copy_(span)
                return first
        if any(isinstance(value, DeviceTensor) for value in kwargs.values()):
            raise TypeError(f"{func} cannot take a Vulkan tensor by keyword")
        return func(*_on_host(args), **kwargs)

    def _in_place(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """What needs no copy on the host."""
        if func.is_view:
            if (parts := func.decompose(self, *args, **kwargs)) is not NotImplemented:
                return parts  # as of `reshape`, which may have to copy
            views = func(self._outline, *args, **kwargs)
            if isinstance(views, torch.Tensor):
                return DeviceTensor(self._origin, views)
            return [DeviceTensor(self._origin, view) for view in views]
        if func is aten.zeros_like.default:
            return empty(self.gpu, self.shape, self.dtype).zero_()
        if not self.is_contiguous():
            return NotImplemented
        if func is aten.copy_.default:
            return self._copy_from(args[0])
        if func in (aten.fill_.Scalar, aten.zero_.default):
            word = torch.full((4 // self.itemsize or 1,), args[0] if args else 0, dtype=self.dtype)
            words = word.view(torch.uint32).tolist()
            if self.nbytes and len(set(words)) == 1 and not (self.nbytes | self.place.offset) % 4:
                self.gpu.fill(self.place, self.nbytes, words[0])
                return self
        if func is aten._to_copy.default and kwargs.get("non_blocking"):
            same = kwargs.get("dtype", self.dtype) == self.dtype
            if same and kwargs.get("device", self.device) == self.device:
                return self._fetched(wait=False)
        return NotImplemented

    def _copy_from(self, source: torch.Tensor) -> DeviceTensor:
        if isinstance(source, DeviceTensor) and source.gpu is self.gpu:
            alike = source.shape == self.shape and source.dtype == self.dtype
            if alike and source.is_contiguous():
                self.gpu.copy(source.place, self.place, self.nbytes)
                return self
        if self.numel():
            numbers = source.cpu().to(self.dtype).expand(self.shape).contiguous()
            self.gpu.write(self.place, _bytes(numbers).numpy())
        return self

    def _span(self) -> DeviceTensor:
        """From its first element to its last."""
        steps = zip(self.shape, self.stride(), strict=True)
        count = self.numel() and 1 + sum((size - 1) * stride for size, stride in steps)
        return DeviceTensor(self._origin, self._outline.as_strided((count,), (1,)))

    def _fetched(self, *, wait: bool) -> torch.Tensor:
        """Unless it is waited for, it is there once a later fence has passed."""
        span = torch.empty(self._span().shape, dtype=self.dtype)
        if span.numel():
            self.gpu.read(self.place, _bytes(span).numpy())
        if wait:
            self.gpu.queue.finish()
        return span.as_strided(self.shape, self.stride())


def empty(
    gpu: GpuContext, shape: Sequence[int], dtype: torch.dtype = torch.uint8, where: Where = "device"
) -> DeviceTensor:
    outline = torch.empty(tuple(shape), dtype=dtype, device="meta")
    return DeviceTensor(gpu.take(math.prod(shape) * dtype.itemsize, where), outline)


def _bytes(numbers: torch.Tensor) -> torch.Tensor:
    return numbers.as_strided((numbers.numel(),), (1,)).view(torch.uint8)


def _on_host(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_on_host(part) for part in item]
    return item.cpu() if isinstance(item, DeviceTensor) else item
