#!/bin/sh
# Puts Windows' CPython, torch's Windows wheel and the tests' packages into build/wine.
set -eu
home=$PWD/build/wine
for program in wine micromamba x86_64-w64-mingw32-ld unshare ip; do
    if ! command -v $program >/dev/null; then
        echo "$program is missing. Install micromamba, and Debian's wine, wine64, binutils-mingw-w64-x86-64 and iproute2." >&2
        exit 1
    fi
done

if [ ! -e "$home/python/python.exe" ]; then
    micromamba create -y -q -p "$home/python" --platform win-64 --override-channels -c conda-forge python=3.12
fi
# Wine's WMI crashes this module, and `platform` does without it.
rm -f "$home/python/DLLs/_wmi.pyd"

# Unlike pip, uv reads each package's conditions as another system would.
"${PYTHON:-python3}" -m venv "$home/tools"
"$home/tools/bin/python" -m pip install -q uv
"$home/tools/bin/uv" pip install -q --no-cache --python "$home/tools/bin/python" --python-platform windows \
    --python-version 3.12 --only-binary :all: --target "$home/python/Lib/site-packages" \
    -c constraints.txt -r pyproject.toml --extra test

# Packages that are written in Rust take their random bytes from a library that Wine 8 lacks.
printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$home/forward.def"
x86_64-w64-mingw32-ld --shared --entry 0 -o "$home/python/bcryptprimitives.dll" "$home/forward.def"

# The tests run offline, so the model that one of them reads is fetched now.
"$home/tools/bin/python" -m pip install -q -c constraints.txt huggingface_hub
HF_HOME=$home/models "$home/tools/bin/hf" download distilbert/distilgpt2 model.safetensors
