"""A folder that mlx-lm loads. gabctl's quantised layout is MLX's own, so those weights go in as they are.

An open family loads as itself. Gab and WikiGPT bring their own code, and need `--trust-remote-code`.
"""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gabctl import ops
from gabctl.errors import InputError
from gabctl.formats.card import model_card
from gabctl.formats.exports import (
    as_argument,
    calibration_stamp,
    export_folder,
    has_mark,
    holds_texts,
    is_for_chat,
    is_to_be_calibrated,
    require_vocabulary,
)
from gabctl.formats.families import OPEN_FAMILIES, config_fields
from gabctl.formats.json_files import json_text
from gabctl.formats.memory_maps import arrays_of, release, same_bits
from gabctl.formats.model_file import Format, ModelFile, StoredModel, WriteOptions, cast_releasing
from gabctl.formats.safetensors.model import INDEX_SUFFIX, layouts
from gabctl.formats.safetensors.tensor_file import Layout, read_tensors, stream_tensors
from gabctl.formats.thinking import chat_template
from gabctl.formats.transformers.export import generation_config
from gabctl.formats.transformers.tokenizer import TOKENIZER_FILES, special_ids, tokenizer_files
from gabctl.model import family_of, tensors
from gabctl.runs.folder import MODEL_FILE
from gabctl.tokenizer import BytePairs

_CODE = "modeling_gab.py"
_FILES = (MODEL_FILE, "config.json", "generation_config.json", "README.md", *TOKENIZER_FILES, _CODE)
_MARK = "gabctl_mlx_export_version"
# Parts of tensors' names that mlx-lm, or `modeling_gab.py`, has otherwise.
_RENAMED = {
    "gab": {"experts.up_proj": "switch_mlp.fc1", "experts.down_proj": "switch_mlp.fc2"}
    | {"experts.up_bias": "switch_mlp.fc1.bias", "up_bias": "up_proj.bias"},
    "mixtral": {"mlp.router": "block_sparse_moe.gate", "mlp.experts": "block_sparse_moe.switch_mlp"},
    "granitemoe": {"mlp.router": "block_sparse_moe.router.layer", "mlp.experts": "block_sparse_moe.switch_mlp"},
    "qwen3_moe": {"mlp.router": "mlp.gate", "mlp.experts": "mlp.switch_mlp"},
}
# Keys that Transformers has defaults for, and some of mlx-lm's classes do not.
_SPELT_OUT = {"attention_bias": False, "mlp_bias": False}
_QWEN3_MOE_KEYS = {"decoder_sparse_step": 1, "mlp_only_layers": []}


class _Tensor(NamedTuple):
    parts: list[ops.Part]  # the experts, if it is stacked
    shape: tuple[int, ...]
    dtype: Any  # one of `ops.BITS`


def _plan(stored: StoredModel, dtype: ops.Dtype | None) -> dict[str, _Tensor]:
    """mlx-lm computes in the widest precision that it meets, so all that is not quantised has the same one."""
    assert stored.vocabulary is not None
    config, precision = stored.config, dtype or stored.dtype
    floats, renamed, planned = "f32" if precision == "f32" else "bf16", _RENAMED.get(family_of(config), {}), {}
    for name, tensor in tensors(config).items():
        weight, shape = stored.weights[name], tensor.shape
        parts: list[Any] = [weight[e] for e in range(config.experts)] if tensor.stacked else [weight]
        if tensor.role in ("embedding", "output"):  # mlx-lm could generate the rows that no token has
            parts, shape = [parts[0][: stored.vocabulary.size]], (stored.vocabulary.size, config.dim)
        kind = stored.cast_to(dtype) or ops.dtype_of(weight)
        quantized = tensor.is_matrix and kind.startswith("q") and shape[-1] % ops.GROUP == 0  # MLX pads no group
        theirs = next((name.replace(*pair) for pair in renamed.items() if pair[0] in name), name)
        planned[theirs] = _Tensor(parts, shape, kind if quantized else floats)
    return planned


def _layouts(planned: dict[str, _Tensor]) -> dict[str, Layout]:
    return {own: layout for name, one in planned.items() for own, layout in layouts(name, one.shape, one.dtype).items()}


def _arrays(planned: dict[str, _Tensor]) -> Iterator[tuple[str, np.ndarray]]:
    for name, (parts, shape, dtype) in planned.items():
        cast = tuple(cast_releasing(part, dtype) for part in parts)
        by_field = zip(*map(arrays_of, cast), strict=True)
        for (own, layout), arrays in zip(layouts(name, shape, dtype).items(), by_field, strict=True):
            yield own, (np.stack(arrays) if len(arrays) > 1 else arrays[0]).reshape(layout.shape)
        release(cast)


def _admit(source: ModelFile, dtype: ops.Dtype | None) -> ops.Dtype | None:
    require_vocabulary(source)
    config, family = source.config, family_of(source.config)
    lacks = None
    if family in ("mixtral", "qwen3_moe") and config.rope_scaling:
        lacks = "scaling of RoPE"
    if family in ("mixtral", "qwen2", "granite", "granitemoe") and config.heads * config.head_dim != config.dim:
        lacks = "head size other than the hidden size over the heads"
    if lacks:
        raise InputError(f"mlx-lm cannot run {source.files[0]}: its {family} has no {lacks}. Pass --to transformers.")
    return dtype or ("bf16" if source.dtype == "f16" else None)


def _command(folder: str, model: ModelFile | StoredModel) -> list[str]:
    trust = [] if family_of(model.config) in OPEN_FAMILIES else ["--trust-remote-code"]
    return ["mlx_lm.chat" if is_for_chat(model) else "mlx_lm.generate", "--model", folder, *trust]


def _config(stored: StoredModel, planned: dict[str, _Tensor]) -> str:
    assert stored.vocabulary is not None
    family = family_of(stored.config)
    fields = config_fields(stored.config) | (_SPELT_OUT if family in OPEN_FAMILIES else {})
    if family not in OPEN_FAMILIES:
        del fields["model_type"]  # Transformers, which loads the tokenizer, warns of one that it does not know
        fields["model_file"] = _CODE
    if family == "qwen3_moe":
        fields |= _QWEN3_MOE_KEYS | {"intermediate_size": stored.config.hidden}
    bits = {name.removesuffix(".weight"): ops.BITS[one.dtype] for name, one in planned.items() if one.dtype[0] == "q"}
    if bits:
        usual = {"group_size": ops.GROUP, "bits": min(bits.values())}
        others = {name: usual | {"bits": own} for name, own in bits.items() if own != usual["bits"]}
        fields["quantization"] = usual | others
    fields |= special_ids(stored.vocabulary) | {"vocab_size": stored.vocabulary.size}
    return json_text(fields | {_MARK: 1})


def _texts(stored: StoredModel, planned: dict[str, _Tensor]) -> dict[str, str]:
    vocabulary, family = stored.vocabulary, family_of(stored.config)
    template = chat_template(stored) if isinstance(vocabulary, BytePairs) and vocabulary.can_chat else ""
    return {
        **({} if family in OPEN_FAMILIES else {_CODE: Path(__file__).with_name(_CODE).read_text("utf-8")}),
        **tokenizer_files(stored, family, own_code=False, template=template),
        "config.json": _config(stored, planned),
        "generation_config.json": generation_config(stored),
    }


def _metadata(stored: StoredModel) -> dict[str, str]:
    return {"format": "mlx", "calibration": calibration_stamp(stored) or ""}


def _write(folder: Path, stored: StoredModel, options: WriteOptions) -> None:
    planned = _plan(stored, options.dtype)
    use = f"With `mlx-lm` installed, in this folder:\n\n```sh\n{shlex.join(_command('.', stored))}\n```"
    card = model_card(folder.resolve().name, stored, options.dtype or stored.dtype, library="mlx", use=use)
    with export_folder(folder, _texts(stored, planned) | {"README.md": card}, _FILES) as partial:
        path, arrays, metadata = partial / MODEL_FILE, _arrays(planned), _metadata(stored)
        stream_tensors(
            path, _layouts(planned), arrays, metadata, sync=False, progress=options.progress, check=stored.check
        )


def _holds(folder: Path, stored: StoredModel, options: WriteOptions) -> bool:
    with suppress(InputError):
        there, metadata = read_tensors(folder / MODEL_FILE)
        if is_to_be_calibrated(stored):
            return metadata == _metadata(stored)
        planned = _plan(stored, options.dtype)
        if there.keys() == _layouts(planned).keys() and holds_texts(folder, _texts(stored, planned)):
            return all(same_bits(array, there[name]) for name, array in _arrays(planned))
    return False


def _owns(folder: Path) -> bool:
    """mlx-lm passes the mark on to whatever it saves from an export, and always adds an index."""
    return has_mark(folder / "config.json", _MARK) and not (folder / f"model{INDEX_SUFFIX}").exists()


MLX: Format = Format(
    "mlx",
    write=_write,
    outputs=lambda folder: [folder / name for name in _FILES],
    admit=_admit,
    owns=_owns,
    bits=ops.CODE_BITS,
    commands=lambda folder, source: [_command(as_argument(folder), source)],
    holds=_holds,
)
