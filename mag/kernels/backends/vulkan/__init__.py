"""The backend for any GPU with a Vulkan 1.3 driver. Its kernels are Slang, in `shaders/`."""
