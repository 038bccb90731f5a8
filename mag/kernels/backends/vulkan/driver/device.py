"""A logical device, and the pipelines on it."""

from __future__ import annotations

from typing import Any

from mag.kernels.backends.vulkan.driver.adapters import BUDGET, MATRICES, NEEDED, Adapter
from mag.kernels.backends.vulkan.driver.api import (
    NULL,
    chained,
    check,
    created,
    ffi,
    lib,
    listed,
    ref,
    vk,
)


class Device:
    """Kernels find all memory by its address, so every pipeline has the one `layout`."""

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        families = listed(
            "VkQueueFamilyProperties", lib.vkGetPhysicalDeviceQueueFamilyProperties, adapter.handle
        )
        computing = [n for n, f in enumerate(families) if f.queueFlags & lib.VK_QUEUE_COMPUTE_BIT]
        # On one without graphics, a long step does not freeze the desktop.
        self.family = min(
            computing, key=lambda n: families[n].queueFlags & lib.VK_QUEUE_GRAPHICS_BIT
        )
        self.tick_bits: int = families[self.family].timestampValidBits

        wanted = {version: dict.fromkeys(names, 1) for version, names in NEEDED.items()}
        features = [
            vk.VkPhysicalDeviceFeatures2(features=vk.VkPhysicalDeviceFeatures(**wanted.pop(""))),
            *(getattr(vk, f"VkPhysicalDeviceVulkan{v}Features")(**on) for v, on in wanted.items()),
        ]
        extensions = [BUDGET] * (BUDGET in adapter.extensions)
        if adapter.fragment:
            features.append(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=1))
            extensions.append(MATRICES)
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.family, pQueuePriorities=[1.0])
        info = vk.VkDeviceCreateInfo(pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions)
        chained(info, *features)
        self.handle = created("Device", adapter.handle, info)

        pushed = vk.VkPushConstantRange(lib.VK_SHADER_STAGE_COMPUTE_BIT, 0, adapter.push_bytes)
        layout = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[pushed])
        self.layout = created("PipelineLayout", self.handle, layout)

    def pipeline(self, code: bytes, subgroup: int) -> Any:
        """Of a kernel's SPIR-V."""
        info = vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code)
        module = created("ShaderModule", self.handle, info)
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=subgroup)
        stage = vk.VkPipelineShaderStageCreateInfo(
            pNext=size if self.adapter.sized else None,
            flags=lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
            stage=lib.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName="main",
        )
        info = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
        pipeline = ffi.new("VkPipeline*")
        try:
            check(lib.vkCreateComputePipelines(self.handle, NULL, 1, ref(info), NULL, pipeline))
        finally:
            lib.vkDestroyShaderModule(self.handle, module, NULL)
        return pipeline[0]
