"""Any GGUF is read as the `gguf` package wrote it, or else refused."""

import math
from dataclasses import replace

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime.checkpoint.gguf.reader import read_gguf
from runtime.checkpoint.layout import normalized
from runtime.conversion import save_gguf
from runtime.families import FAMILIES
from runtime.graph.weight import Weight, block_size
from runtime.locate import open_checkpoint
from support.gguf_files import finish, small_llama
from support.properties import (
    EDGES,
    FLOATS,
    INTEGERS,
    SCALARS,
    accepted_or_refused,
    damaged,
    edited,
    examples,
    run_model,
    run_tokenizer,
)
from support.synthetic import write_synthetic

_Type = gguf.GGUFValueType
_VALUES = {
    _Type.STRING: st.text(),
    _Type.BOOL: st.booleans(),
    _Type.FLOAT32: st.floats(width=32, allow_nan=False),
    _Type.FLOAT64: st.floats(allow_nan=False),
    **{_Type[f"UINT{n}"]: st.integers(0, 2**n - 1) for n in (8, 16, 32, 64)},
    **{_Type[f"INT{n}"]: st.integers(-(2 ** (n - 1)), 2 ** (n - 1) - 1) for n in (8, 16, 32, 64)},
}
TYPED_VALUES = st.one_of(
    st.tuples(values, st.just(kind))
    | st.tuples(st.lists(values, min_size=1, max_size=4), st.just(_Type.ARRAY), st.just(kind))
    for kind, values in _VALUES.items()
)
TYPES = st.sampled_from(["F32", "F16", "BF16", "Q8_0", "Q4_1", "Q4_K", "IQ2_XS", "MXFP4", "TQ1_0"])

_SMALL = {"hidden": 64, "heads": 2, "vocab": 300, "expert_ff": 32, "dense_ff": 64, "layers": 2}
_SPARSE = _SMALL | {"experts": 4, "experts_used": 2}
MODELS = {
    "smollm2": _SMALL | {"kv_heads": 2},
    "v3": _SPARSE | {"q_lora": 32},
    "qwen3-moe": _SPARSE | {"kv_heads": 1},
    "gpt-oss": _SPARSE | {"kv_heads": 1},
    "qwen3-next": _SPARSE | {"layers": 4},
}
OPTIONAL_KEYS = """
    rope.dimension_count rope.scaling.factor rope.scaling.yarn_beta_fast rope.scaling.attn_factor
    rope.scaling.yarn_log_multiplier rope.scaling.original_context_length attention.key_length
    attention.value_length attention.scale attention.sliding_window
    attention.sliding_window_pattern attention.temperature_length expert_group_count
    expert_group_used_count nextn_predict_layers full_attention_interval logit_scale
""".split()  # noqa: SIM905


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "m.gguf"
    write_synthetic(path, request.param, "q8_0", **MODELS[request.param])
    return read_gguf(path, FAMILIES)


@examples(20)
@given(
    values=st.lists(TYPED_VALUES, max_size=5),
    tensors=st.lists(st.tuples(TYPES, st.lists(st.integers(1, 3), min_size=1, max_size=4))),
    alignment=st.sampled_from([8, 32, 4096]),
)
def test_what_gguf_writes_is_read_and_written_back(tmp_path, values, tensors, alignment):
    writer = gguf.GGUFWriter(path := tmp_path / "m.gguf", "llama")
    writer.add_custom_alignment(alignment)
    for number, typed in enumerate(values):
        writer.add_key_value(f"k{number}", *typed)
    stored = {}
    for number, (kind, (*rows, blocks)) in enumerate(tensors):
        shape = (*rows, blocks * block_size(kind)[1])
        stored[f"t{number}"] = np.random.default_rng(number).integers(256, size=shape, dtype="u1")
        writer.add_tensor(
            f"t{number}", stored[f"t{number}"], raw_dtype=gguf.GGMLQuantizationType[kind]
        )
    checkpoint = open_checkpoint(finish(writer, path))
    save_gguf(checkpoint, tmp_path / "copy.gguf")
    copy = gguf.GGUFReader(tmp_path / "copy.gguf")

    for number, (value, *_) in enumerate(values):
        assert checkpoint.metadata[f"k{number}"] == value
        field = copy.fields[f"k{number}"]
        is_rounded = field.types[-1] == _Type.FLOAT32
        assert field.contents() == (np.float32(value).tolist() if is_rounded else value)
    assert list(checkpoint.tensors) == [tensor.name for tensor in copy.tensors] == list(stored)
    for weight, tensor in zip(checkpoint.tensors.values(), copy.tensors, strict=True):
        expected = stored[weight.name].tobytes()
        assert weight.read(0, weight.rows).tobytes() == tensor.data.tobytes() == expected


def test_a_damaged_header_runs_or_is_refused(tmp_path):
    whole = small_llama().write(path := tmp_path / "m.gguf", "Q8_0").read_bytes()

    @examples(120)
    @given(damaged(whole, gguf.GGUFReader(path).data_offset))
    def check(content):
        path.write_bytes(content)
        with accepted_or_refused():
            run_model(open_checkpoint(path))

    check()


@examples(15)
@given(data=st.data())
def test_any_settings_run_or_are_refused(model, data):
    prefix = model.settings.prefix
    keys = {key for key in model.metadata if key.startswith(prefix)}
    keys = st.sampled_from(sorted(keys | {prefix + key for key in OPTIONAL_KEYS}))
    values = st.one_of(st.sampled_from(EDGES), FLOATS, SCALARS, st.lists(INTEGERS, max_size=4))
    changes = data.draw(st.dictionaries(keys, values, min_size=1, max_size=2))
    scaling = {prefix + "rope.scaling.type": data.draw(st.sampled_from(["linear", "yarn"]))}
    with accepted_or_refused():
        run_model(normalized(replace(model, metadata=model.metadata | scaling | changes)))


@examples(15)
@given(data=st.data())
def test_tensors_of_any_shape_and_type_run_or_are_refused(model, data):
    tensors = dict(model.tensors)
    old = tensors.pop(data.draw(st.sampled_from(sorted(tensors))))
    lengths = st.sampled_from([*old.shape, 1, 2, 3, 32, 96])
    shapes = st.just(old.shape) | st.lists(lengths, min_size=1, max_size=4).map(tuple)
    shape = data.draw(shapes.filter(lambda shape: math.prod(shape) < 1 << 20))
    kind = data.draw(TYPES.filter(lambda kind: shape[-1] % block_size(kind)[0] == 0))
    roles = ["attn_qkv", "attn_kv_b", "ffn_gate_up_exps", "ffn_up.0", "ssm_in", "attn_q_norm"]
    others = st.sampled_from([f"blk.1.{role}.weight" for role in roles])
    name = data.draw(st.just(old.name) | st.just(old.name.replace(".weight", ".bias")) | others)

    def read(start, stop):
        size = (stop - start, tensors[name].row_bytes)
        return np.random.default_rng(start).integers(256, size=size, dtype="u1")

    tensors = {old.name: old, **tensors, name: Weight(name, shape, kind, read)}
    with accepted_or_refused():
        run_model(normalized(replace(model, tensors=tensors)))


@pytest.mark.parametrize("model", ["smollm2"], indirect=True)
@examples(40)
@given(data=st.data())
def test_any_vocabulary_works_or_is_refused(model, data):
    keys = {key: value for key, value in model.metadata.items() if key.startswith("tokenizer.")}
    with accepted_or_refused():
        run_tokenizer(edited(data, keys))
