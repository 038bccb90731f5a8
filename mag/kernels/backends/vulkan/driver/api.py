"""The Vulkan loader, through the `vulkan` package's declarations. It needs no torch."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

from mag.errors import MagError, OutOfMemoryError

NO_DRIVER = (
    "no Vulkan driver is installed: install your GPU's (on Debian and Ubuntu, "
    "mesa-vulkan-drivers), or use --device cpu"
)
VERSION = 1 << 22 | 3 << 12  # 1.3

try:
    import vulkan
except ModuleNotFoundError:
    raise MagError("the `vulkan` package is missing: `pip install vulkan slangtorch`") from None
except OSError:
    raise MagError(NO_DRIVER) from None

vk: Any = vulkan  # constants, and constructors that fill in `sType`
ffi: Any = vulkan.ffi
lib: Any = vulkan.lib
NULL = ffi.NULL
ref = ffi.addressof


def check(result: int) -> None:
    if result in (lib.VK_ERROR_OUT_OF_DEVICE_MEMORY, lib.VK_ERROR_TOO_MANY_OBJECTS):
        raise OutOfMemoryError("the GPU is out of memory")
    if result == lib.VK_ERROR_OUT_OF_HOST_MEMORY:
        raise OutOfMemoryError("the GPU's driver is out of RAM")
    if result == lib.VK_ERROR_INCOMPATIBLE_DRIVER:
        raise MagError(NO_DRIVER)
    if result == lib.VK_ERROR_DEVICE_LOST:
        raise MagError("the GPU's driver has reset the GPU: see the system's log, and restart mag")
    if result < 0:
        name = getattr(vk.exception_codes.get(result), "__name__", result)
        raise MagError(f"the Vulkan driver failed: {name}")


def created(kind: str, owner: Any, info: Any) -> Any:
    """The handle from `vkCreate<kind>`."""
    handle = ffi.new(f"Vk{kind}*")
    check(getattr(lib, f"vkCreate{kind}")(owner, ref(info), NULL, handle))
    return handle[0]


def listed(kind: str, call: Callable[..., int | None], *arguments: Any, **preset: int) -> Any:
    """The array from a call that is asked first for its length."""
    count = ffi.new("uint32_t*")
    check(call(*arguments, count, NULL) or 0)
    items = ffi.new(f"{kind}[]", [preset] * count[0] if preset else count[0])
    check(call(*arguments, count, items) or 0)
    return items


def chained(*structs: Any) -> Any:
    """The first, with the others behind it. The caller keeps them alive."""
    for struct, following in pairwise(structs):
        struct.pNext = ref(following)
    return ref(structs[0])


def text(characters: Any) -> str:
    found: bytes = ffi.string(characters)
    return found.decode(errors="replace")


@cache
def instance() -> Any:
    application = vk.VkApplicationInfo(pApplicationName="mag", apiVersion=VERSION)
    info, handle = vk.VkInstanceCreateInfo(pApplicationInfo=application), ffi.new("VkInstance*")
    check(lib.vkCreateInstance(ref(info), NULL, handle))
    return handle[0]
