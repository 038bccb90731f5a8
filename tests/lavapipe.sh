#!/bin/sh
# Runs a command on lavapipe, Mesa's Vulkan device on the CPU, under the validation layer.
# See docs/vulkan.md.
#
#   tests/lavapipe.sh fetch        gets both from conda-forge, once
#   tests/lavapipe.sh COMMAND...   fails if the command does, or if the layer finds anything
set -eu
tree=$(cd "$(dirname "$0")/.." && pwd)
root=${MAG_TEST_LAVAPIPE_DIR:-$tree/.venv/lavapipe}

if [ "$1" = fetch ]; then
    micromamba create --quiet --yes --prefix "$root" --channel conda-forge \
        mesa-lavapipe=26.2 libvulkan-loader vulkan-validation-layers=1.4.341
    # Only these go before the system's libraries. Python would load the older libstdc++ first.
    mkdir -p "$root/loader"
    for name in libvulkan.so.1 libVkLayer_khronos_validation.so libstdc++.so.6 libgcc_s.so.1; do
        ln -sf "../lib/$name" "$root/loader"
    done
    ln -sf ../bin/spirv-val "$root/loader"
    exit
fi

export LD_LIBRARY_PATH="$root/loader${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
export PATH="$PATH:$root/loader"
export VK_DRIVER_FILES="$root/share/vulkan/icd.d"
export VK_ADD_LAYER_PATH="$root/share/vulkan/explicit_layer.d"
export VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
export VK_KHRONOS_VALIDATION_VALIDATE_SYNC=true
export VK_KHRONOS_VALIDATION_REPORT_FLAGS=error,warn

output=$(mktemp) && trap 'rm -f "$output" "$output.failed"' EXIT
{ "$@" || touch "$output.failed"; } | tee "$output"
[ ! -e "$output.failed" ] && ! grep --quiet '^Validation \(Error\|Warning\)' "$output"
