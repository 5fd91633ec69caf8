import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from gabctl import formats
from gabctl.errors import InputError

DTYPES = st.sampled_from([np.dtype(name) for name in ("f4", "f2", "f8", "i8", "u4", "u1", "?")])
ARRAYS = arrays(DTYPES, array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=20))
TENSORS = st.dictionaries(st.text(min_size=1, max_size=8), ARRAYS | ARRAYS.map(np.transpose), max_size=5)


def bits(tensors):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in tensors.items()}


@given(TENSORS)
def test_files_are_those_of_the_safetensors_library(tmp_path_factory, tensors):
    path = tmp_path_factory.getbasetemp() / "any.safetensors"
    formats.write_tensors(path, tensors, {"note": "é"})
    assert bits(safetensors.numpy.load_file(path)) == bits(tensors)
    read, metadata = formats.read_tensors(path)
    assert (bits(read), metadata) == (bits(tensors), {"note": "é"})
    assert all(array.flags.aligned and not array.flags.writeable for array in read.values())

    path.unlink()
    safetensors.numpy.save_file({name: array.copy("C") for name, array in tensors.items()}, path)
    assert bits(formats.read_tensors(path)[0]) == bits(tensors)


def test_an_odd_tensor_does_not_push_the_others_off_their_cache_lines(tmp_path):
    tensors = {"odd": np.ones(3, "f2"), "first": np.ones((4, 16), "f4"), "second": np.ones((2, 32), "f2")}
    formats.write_tensors(tmp_path / "file", tensors)
    read, _ = formats.read_tensors(tmp_path / "file")
    assert [read[name].ctypes.data % 64 for name in ("first", "second")] == [0, 0]


def test_a_stream_that_ends_early_leaves_the_old_file(tmp_path):
    path, layout = tmp_path / "file", formats.Layout((2,), np.dtype("f4"))
    path.write_text("old")
    with pytest.raises(ValueError, match="no value came for b"):
        formats.stream_tensors(path, {"a": layout, "b": layout}, [("a", np.ones(2, "f4"))])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "header",
    [
        [],
        {"a": 1},
        {"a": {"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]}},
        {"a": {"dtype": "F32", "shape": [0, 2**48, 2**48], "data_offsets": [0, 0]}},
        {"a": {"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]}},
        {name: {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} for name in "ab"},
        {"__metadata__": {"a": []}},
    ],
)
def test_a_header_that_lies_is_refused(tmp_path, header):
    text = json.dumps(header).encode()
    (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text + bytes(8))
    with pytest.raises(InputError, match="file"):
        formats.read_tensors(tmp_path / "file")
