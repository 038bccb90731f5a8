#!/bin/sh
# Runs Windows' Python under Wine, on this working tree. See docs/windows.md.
#
#   tests/wine.sh fetch          gets that Python and the Windows wheels, once
#   tests/wine.sh                runs the tests that tests/windows.txt lists
#   tests/wine.sh -m mag doctor  passes any other arguments to python.exe
#
# Wine gets a home of its own, a clean environment and a network with only loopback.
set -eu
tree=$(cd "$(dirname "$0")/.." && pwd)
root=${MAG_TEST_WINE_DIR:-$tree/.venv/wine}

fetch() {
    python=$tree/.venv/bin/python
    wheels="--quiet --platform win_amd64 --python-version 3.11 --only-binary :all:"
    wheels="$wheels --constraint $tree/constraints.txt --dest $root/wheels"
    CONDA_OVERRIDE_WIN=10 micromamba create --quiet --yes --prefix "$root/python" \
        --platform win-64 --channel conda-forge python=3.11
    # pip reads markers as this system's, and would add CUDA's libraries for Linux to torch.
    "$python" -m pip download $wheels --no-deps torch
    "$python" - "$tree/pyproject.toml" >"$root/requirements.txt" <<'PYTHON'
import sys, tomllib
needed = tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"]
print(*(line for line in needed if ";" not in line and not line.startswith("torch")), sep="\n")
PYTHON
    "$python" -m pip download $wheels --requirement "$root/requirements.txt" \
        colorama fsspec networkx sympy \
        anthropic hypothesis ollama openai pytest pytest-asyncio pytest-timeout safetensors transformers
    for wheel in "$root"/wheels/*.whl; do
        "$python" -m zipfile --extract "$wheel" "$root/python/Lib/site-packages"
    done
    # What Wine lacks: see these two files.
    "$python" -m pip install --quiet --no-deps --upgrade --target "$root/zig" ziglang
    cp "$tree/tests/support/wine_zig.py" "$root/python/Lib/site-packages/ziglang.py"
    ZIG_GLOBAL_CACHE_DIR=$root/zig/cache "$root/zig/ziglang/zig" cc -target x86_64-windows-gnu \
        -shared -o "$root/python/bcryptprimitives.dll" "$tree/tests/support/bcryptprimitives.c"
}

inside() {
    ip link set lo up
    trap 'wineserver --kill' EXIT
    [ -e "$WINEPREFIX/system.reg" ] || wine winecfg -v win10
    wine "$root/python/python.exe" "$@"
}

case ${1:-} in
fetch) fetch ;;
inside) shift && inside "$@" ;;
*)
    [ $# -gt 0 ] || set -- -X utf8 -m pytest --quiet --timeout 1200 @tests/windows.txt
    mkdir -p "$root/home" && cd "$tree"
    exec env -i PATH=/usr/sbin:/usr/bin:/bin LANG=C.UTF-8 TERM="${TERM:-dumb}" HOME="$root/home" \
        MAG_TEST_WINE_DIR="$root" WINEPREFIX="$root/home/prefix" WINEDEBUG=-all \
        WINEDLLOVERRIDES="mscoree,mshtml,winedbg.exe=;ucrtbase=n,b" WINEPATH="Z:$root/python/Library/bin" \
        KMP_AFFINITY=disabled PYTHONPATH="Z:$tree" PYTHONPYCACHEPREFIX="Z:$root/pycache" \
        unshare --net --map-root-user sh "$tree/tests/wine.sh" inside "$@"
    ;;
esac
