"""Vulkan itself: devices, their memory and queue, and the shader compiler."""
