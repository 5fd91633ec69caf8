#!/usr/bin/env bash
# Run tests on emulated Arm processors, from x86 Linux: `tests/on_arm.sh FOLDER [pytest's arguments]`.
# FOLDER gets qemu, an Arm Python and the compiled kernels. PYTHON is this machine's own, and ARM_CPUS picks processors.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p "$1"
folder="$(cd "$1" && pwd)"
shift
python="${PYTHON:-python3.15}"

if [ ! "$folder/.installed" -nt pyproject.toml ]; then
    installer="$(type -P micromamba || type -P mamba || type -P conda)" || {
        echo "qemu and Python for Arm come from conda-forge: install micromamba, mamba or conda." >&2
        exit 1
    }
    rm -rf "$folder/qemu" "$folder/python"
    create() { "$installer" create -y -q --override-channels -c conda-forge -p "$@"; }
    create "$folder/qemu" qemu-execve-aarch64 # this build also emulates the processes that a test starts
    CONDA_SUBDIR=linux-aarch64 create "$folder/python" python=3.15 "sysroot_linux-aarch64=2.39" libstdcxx

    # clevercsv has no wheel for Python 3.15, and none of these tests reads a CSV file.
    "$python" -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
        grep -v clevercsv >"$folder/requirements.txt"
    "$python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts --only-binary :all: \
        --platform=manylinux2014_aarch64 --platform=manylinux_2_{17..39}_aarch64 \
        --target "$folder/python/lib/python3.15/site-packages" -r "$folder/requirements.txt" pytest hypothesis
    touch "$folder/.installed"
fi

export QEMU_EXECVE="$folder/qemu/bin/qemu-execve-aarch64" QEMU_LD_PREFIX="$folder/python/aarch64-conda-linux-gnu/sysroot"
export QEMU_SET_ENV="LD_LIBRARY_PATH=$folder/python/lib" GABCTL_CACHE="$folder/cache"

# The Neoverse N1 has the dot-product instructions, as every Apple chip does. The Cortex-A72 lacks them.
for cpu in ${ARM_CPUS:-neoverse-n1 cortex-a72}; do
    echo "On $cpu:"
    QEMU_CPU="$cpu" "$QEMU_EXECVE" "$folder/python/bin/python3.15" -m pytest "$@"
done
