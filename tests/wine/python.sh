#!/bin/bash
# Runs Windows' python.exe under Wine, with no network but loopback. install.sh must have run.
set -euo pipefail
if [ -z "${WINE_IS_OFFLINE:-}" ]; then
    WINE_IS_OFFLINE=1 exec unshare --net --map-root-user bash "$0" "$@"
fi
ip link set lo up

home=$PWD/build/wine
export WINEPREFIX="$home/prefix" WINEDEBUG=-all WINEPATH="Z:$home/python;Z:$home/python/Library/bin"
# No installers for Mono or Gecko. torch needs Microsoft's own C and C++ runtimes, which come with Python.
# With Wine's, a C++ exception in torch corrupts the heap.
export WINEDLLOVERRIDES="mscoree,mshtml=;ucrtbase,vcruntime140,vcruntime140_1,msvcp140=n,b"
# Intel's OpenMP aborts when it asks Wine about the processor's layout.
export KMP_AFFINITY=disabled
export HF_HOME="Z:$home/models" HF_HUB_OFFLINE=1 PYTHONPATH="Z:$PWD"

trap 'wineserver --kill || true' EXIT
if [ ! -d "$WINEPREFIX" ]; then
    wine wineboot --init
    wine winecfg -v win10
fi
# Under Wine, Python cannot start if its output is a file.
wine "$home/python/python.exe" "$@" 2>&1 | cat
