"""The kernels on processors other than this one."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gabctl import jit
from gabctl.ops.cpu.simd.processor import HAS_SDOT, HAS_VNNI, LANES

ROOT = Path(__file__).parents[2]
X86, ARM, AVX512 = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "+avx2,+avx512f,+avx512bw,+avx512vl"
GENERIC = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
FORCED = {
    "generic": (GENERIC, None),
    "avx2": ({"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}, "+avx2"),
    "avx512": ({"NUMBA_CPU_NAME": "skylake-avx512", "NUMBA_CPU_FEATURES": AVX512}, "+avx512bw"),
    "avxvnni": ({"NUMBA_CPU_NAME": "alderlake", "NUMBA_CPU_FEATURES": "+avx2,+fma,+avxvnni"}, "+avxvnni"),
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
    if name == "avx2" and LANES == 8 and not HAS_VNNI:
        pytest.skip("these are this processor's own instructions")
    files = ["tests/ops/test_integer_products.py"]
    if name != "avxvnni":  # which changes nothing else
        files += (
            *(f"tests/ops/test_{name}.py" for name in ("kernels", "attention", "casting", "training")),
            "tests/model",
        )
    python("-m", "pytest", "-qx", "-p", "no:cacheprovider", "-k", "not definitions", *files, environment=environment)


@pytest.mark.parametrize(
    ("triple", "features", "expected"),
    [
        (X86, AVX512, {r"vpmaddubsw.*zmm": 4 * 16, r"vpmaddwd.*zmm": 8 + 32}),
        (X86, AVX512 + ",+avx512vnni", {r"vpdpbusd.*zmm": 4 * 16, r"vpdpwssd.*zmm": 32}),
        (X86, "+avx2,+fma,+avxvnni", {r"vex.\s+vpdpbusd.*ymm": 4 * 16, r"vex.\s+vpdpwssd.*ymm": 32}),
        (ARM, "+neon,+dotprod", {"sdot": 4 * 16}),
    ],
    ids=["avx512", "avx512vnni", "avxvnni", "arm"],
)
def test_the_integer_tile_compiles_to_dot_instructions(triple, features, expected):
    if triple == X86 and not jit.target()[0].startswith("x86"):
        pytest.skip("LLVM reads only this architecture's assembly")
    assembly = python("-m", "tests.ops.other_processors", "assembly", triple, features, environment={})
    assert {pattern: len(re.findall(pattern, assembly)) for pattern in expected} == expected


@pytest.mark.skipif(not jit.target()[0].startswith("x86"), reason="Numba compiles only for this architecture")
def test_numba_compiles_the_vnni_tile(tmp_path):
    program = "from gabctl.ops.cpu.matmul.integer.routines import sweeper; print(sweeper(4).address())"
    assert int(python("-c", program, environment=FORCED["avxvnni"][0] | {"GABCTL_CACHE": str(tmp_path)}))


@pytest.mark.parametrize(
    ("triple", "features"), [(ARM, "+dotprod"), (X86, AVX512 + ",+avx512vnni")], ids=["arm", "vnni"]
)
def test_the_integer_tile_is_right_with_its_instructions_emulated(triple, features):
    chosen = "tests/ops/test_integer_products.py", "-k", "rounded_activations and (5 or 8)", "-p", "no:cacheprovider"
    assert "2 passed" in python(
        "-m", "tests.ops.other_processors", "emulate", triple, features, *chosen, environment={}
    )


@pytest.mark.skipif("NUMBA_CPU_FEATURES" in os.environ, reason="the instruction set is forced")
def test_arms_dot_instructions_are_used_where_there_are_any():
    assert np._core._multiarray_umath.__cpu_features__["ASIMDDP"] == HAS_SDOT


def test_the_tile_compiles_to_neon_multiply_adds(tmp_path):
    assembly = python("-c", COMPILE_FOR_ARM, environment=GENERIC | {"GABCTL_CACHE": str(tmp_path)})
    assert assembly.count("fmla") >= 24 + 16 + 8  # the accumulators of the three tile heights
