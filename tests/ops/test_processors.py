"""The kernels on processors other than this one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gabctl import jit

ROOT = Path(__file__).parents[2]
GENERIC = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
FORCED = {
    "generic": (GENERIC, None),
    "avx2": ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}, "+avx2"),
    "avx512": ({"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": "+avx512f,+avx512bw,+avx512vl"}, "+avx512bw"),
}

COMPILE_FOR_ARM = """
import re
import llvmlite.binding as llvm
from gabctl import jit

jit.target = lambda: ("aarch64-unknown-linux-gnu", "generic", "+neon")
from gabctl.ops.cpu.matmul.block import block_product
from gabctl.ops.cpu.matmul.tile import F32_TILE

routine = block_product(F32_TILE)
routine.address()
(source,) = routine.dispatcher.inspect_llvm().values()
llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(jit.target()[0]).create_target_machine(features="+neon")
print(machine.emit_assembly(llvm.parse_assembly(re.sub(r"(?m)^target .*", "", source))))
"""


def python(*arguments, environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, cwd=ROOT, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


@pytest.mark.parametrize("name", FORCED)
def test_the_kernel_tests_pass_with_fewer_instructions(name):
    environment, needed = FORCED[name]
    if needed and needed not in jit.target()[2].split(","):
        pytest.skip(f"this processor cannot run {name} code")
    files = *(f"tests/ops/test_{name}.py" for name in ("kernels", "attention", "casting", "training")), "tests/model"
    python("-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", "not definitions", *files, environment=environment)


def test_the_tile_compiles_to_neon_multiply_adds(tmp_path):
    assembly = python("-c", COMPILE_FOR_ARM, environment=GENERIC | {"GABCTL_CACHE": str(tmp_path)})
    assert assembly.count("fmla") >= 24 + 16 + 8  # the accumulators of the three tile heights
