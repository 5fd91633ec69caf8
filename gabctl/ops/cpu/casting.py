"""Rounding float32 matrices to bf16 or to codes. These run on the host whatever the device."""

import numpy as np

from gabctl.ops.cpu.matmul.rows import gather
from gabctl.ops.cpu.runtime.kernel import Kernel, Task, ceil_div, row_tasks, share
from gabctl.ops.cpu.runtime.program import program
from gabctl.ops.cpu.simd.pointers import Bytes, F32Array, Floats, pointer
from gabctl.ops.cpu.simd.processor import LANES
from gabctl.ops.cpu.simd.vector import lane_max, lane_sum, load, maximum, minimum, nearest, splat, store
from gabctl.ops.weights import BF16, GROUP, Quantized, pack

_REFITS = 2  # rounds of least squares on a group's scale and bias; 8 bits have nothing to gain


def to_bf16(values: np.ndarray) -> np.ndarray:
    out = np.empty(values.shape, BF16)
    with program():
        gather(values.reshape(-1, values.shape[-1]), out.reshape(-1, values.shape[-1]))
    return out


@Kernel
def _quantize(
    task: Task, values: F32Array, codes: Bytes, scales: Floats, biases: Floats, bits: int, refits: int
) -> None:
    groups, top, levels = ceil_div(values.columns, GROUP), 2**bits - 1, pointer(task.scratch, np.float32)
    rounded = pointer(levels + GROUP, scales)
    for row in share(task, values.rows):
        for group in range(groups):
            x, end, index = values[row] + group * GROUP, values.columns - group * GROUP, row * groups + group
            low, high, damage = splat(np.inf), splat(-np.inf), splat(0)
            for i in range(0, GROUP, LANES):
                low, high = minimum(low, load(x, i, end)), maximum(high, load(x, i, end))
                damage += load(x, i, end) * 0  # NaN for a weight that is not finite, which must stay that way
            bias = lane_sum(damage) - lane_max(0 - low)
            scale = (lane_max(high) - bias) / np.float32(top)
            for refit in range(refits + 1):
                # Codes are chosen against the scale and bias as they are stored.
                store(max(scale, np.float32(1e-30)), rounded, 0)
                store(bias, rounded, LANES)
                scales[index], biases[index] = rounded[0], rounded[LANES]
                inverse, start = 1 / load(rounded, 0), load(rounded, LANES)
                sum_q = sum_qq = sum_x = sum_qx = splat(0)
                for i in range(0, GROUP, LANES):
                    value = load(x, i, end)
                    q = nearest(minimum(maximum((value - start) * inverse, 0), top))
                    store(q, levels, i)
                    sum_q, sum_qq, sum_x, sum_qx = sum_q + q, sum_qq + q * q, sum_x + value, sum_qx + q * value
                if refit == refits:
                    break
                total_q, total_x = lane_sum(sum_q), lane_sum(sum_x)
                variance = GROUP * lane_sum(sum_qq) - total_q * total_q
                if variance <= 0:
                    break
                scale = np.float32((GROUP * lane_sum(sum_qx) - total_q * total_x) / variance)
                bias = np.float32((total_x - scale * total_q) / GROUP)
            out = codes + index * GROUP
            for i in range(GROUP):
                out[i] = np.int32(levels[i])


def quantize(values: np.ndarray, bits: int) -> Quantized:
    *stack, columns = values.shape
    groups = ceil_div(columns, GROUP)
    codes = np.empty((*stack, groups * GROUP), np.uint8)
    scales, biases = np.empty((*stack, groups), BF16), np.empty((*stack, groups), BF16)
    rows, refits = values.reshape(-1, columns), _REFITS if bits < 8 else 0
    with program():
        _quantize(row_tasks(rows), values=rows, codes=codes, scales=scales, biases=biases, bits=bits, refits=refits)
    return Quantized(pack(codes, bits), scales, biases, columns)
