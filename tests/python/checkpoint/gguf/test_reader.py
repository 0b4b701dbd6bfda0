import os
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from runtime.checkpoint.gguf.header import read_header
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.graph.ggml_types import GGML_TYPES
from runtime.locate import open_checkpoint
from support.gguf_files import GgufContents, finish, small_llama


def refusal(path):
    with pytest.raises(ModelError) as caught:
        open_checkpoint(path)
    assert str(caught.value).isprintable()
    return str(caught.value)


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def entry(name=b"t", dimensions=(32,), kind=0, offset=0):
    rank = len(dimensions)
    return text(name) + struct.pack(f"<I{rank}QIQ", rank, *dimensions, kind, offset)


def test_metadata_of_every_type(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama")
    values = {f"uint{bits}": 2**bits - 1 for bits in (8, 16, 32, 64)}
    values |= {f"int{bits}": -(2 ** (bits - 1)) for bits in (8, 16, 32, 64)}
    values |= {"float32": 0.5, "float64": 0.1, "bool": True, "string": "naïve 中"}
    for kind, value in values.items():
        getattr(writer, f"add_{kind}")(kind, value)
    arrays = {"texts": ["a", "", "é"], "numbers": [1, -2], "nested": [[1], [2, 3]]}
    for key, value in arrays.items():
        writer.add_array(key, value)
    checkpoint = open_checkpoint(finish(writer, tmp_path / "m.gguf"))
    assert checkpoint.metadata == {"general.architecture": "llama"} | values | arrays


@pytest.mark.parametrize(
    "name", [n for n in GGML_TYPES if n in gguf.GGMLQuantizationType.__members__ and n != "F8_E4M3"]
)
def test_rows_are_the_stored_blocks(name, tmp_path):
    kind = gguf.GGMLQuantizationType[name]
    shape = gguf.quant_shape_to_byte_shape((2, 5, 512), kind)
    blocks = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    writer = gguf.GGUFWriter(path := tmp_path / "modèle à part.gguf", "llama")
    writer.add_custom_alignment(128)
    writer.add_tensor("before", np.ones(3, np.float32))
    writer.add_tensor("t", blocks, raw_dtype=kind)
    weight = open_checkpoint(finish(writer, path)).tensors["t"]
    assert (weight.shape, weight.type) == ((2, 5, 512), name)
    np.testing.assert_array_equal(weight.read(3, 8), blocks.reshape(10, -1)[3:8])
    with pytest.raises(IndexError):
        weight.read(3, 11)


def test_a_read_holds_no_mapping_or_descriptor(tmp_path):
    values = np.arange(1 << 20, dtype=np.float32).reshape(1024, -1)
    path = GgufContents("llama", {}, {"t": values}).write(tmp_path / "m.gguf")

    def held():
        descriptors = len(list(Path("/proc/self/fd").iterdir()))
        return Path("/proc/self/maps").read_text().count(str(path)), descriptors

    before = held()
    weight = open_checkpoint(path).tensors["t"]
    small = [weight.read(row, row + 1) for row in range(100)]
    assert held() == before
    large = weight.read(3, 1000)
    assert held() == before
    assert not large.flags.writeable
    np.testing.assert_array_equal(large.view(np.float32), values[3:1000])
    np.testing.assert_array_equal(np.vstack(small).view(np.float32), values[:100])


def test_a_file_that_shrinks_after_opening(tmp_path):
    path = small_llama().write(tmp_path / "m.gguf")
    weight = open_checkpoint(path).tensors["blk.0.ffn_up.weight"]
    os.truncate(path, 2000)
    with pytest.raises(ModelError, match="changed or replaced while"):
        weight.read(0, 1)


BAD_FILES = {
    "is empty": b"",
    "a web page": b"\n<!DOCTYPE html><html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n",
    "PyTorch pickle": b"PK\x03\x04",
    "not a GGUF file": b"Entry not found",
    "cut off": b"GG",
    "version 1": header(version=1),
    "big-endian": header(version=3 << 24),
    "tensors; the limit": header(tensors=2**60),
    "keys; the limit": header(keys=2**60),
    "over 256 MiB": header(keys=1) + text(b"k") + struct.pack("<IQ", 8, 2**62),
    "in GGJT, the format before GGUF": b"tjgg\3\0\0\0",
    "65,536 bytes for a key": header(keys=1) + text(b"k" * 65536),
    "key é is not ASCII": header(keys=1) + text("é".encode()),
    "65 bytes for a tensor's name": header(1) + entry(b"t" * 65),
    "neither 0 nor 1": header(keys=1) + text(b"k") + struct.pack("<IB", 7, 2),
    "unknown value type 13": header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 13, 0),
    "65,536 nested arrays": header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 65537),
    "not a multiple of 8": header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 4),
    "array values; the limit": header(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 0, 2**40),
    "nests arrays": header(keys=1) + text(b"k") + b"\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 5000,
    "unknown value type 77": header(keys=1) + text(b"k") + struct.pack("<I", 77),
    "key k appears twice": header(keys=2) + (text(b"k") + struct.pack("<II", 4, 1)) * 2,
    "alignment is 0": header(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0),
    "5 dimensions": header(1) + entry(dimensions=(1,) * 5),
    "tensor a?b has the unsupported type number 999": header(1) + entry(b"a\nb", kind=999),
    "unsupported type IQ2_BN; get the model in TQ2_0": header(1) + entry(kind=135),
    "unsupported type F64": header(1) + entry(kind=28),
    "impossible shape (0,)": header(1) + entry(dimensions=(0,)),
    "impossible shape (33,) for Q8_0": header(1) + entry(dimensions=(33,), kind=8),
    "needs at least": header(1) + entry(dimensions=(2**63, 2**63)),
    "t is misaligned": header(1) + entry(offset=4) + bytes(999),
    "u is misaligned or overlaps": header(2) + entry() + entry(b"u", offset=32) + bytes(999),
    "t appears twice": header(2) + entry() + entry(offset=128) + bytes(999),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_bad_files_are_named_with_the_cause(cause, tmp_path):
    (path := tmp_path / "m.gguf").write_bytes(BAD_FILES[cause])
    message = refusal(path)
    assert message.startswith(f"{path}: ")
    assert cause in message.removeprefix(str(path))


def test_paths_that_are_not_files(tmp_path):
    assert "No such file" in refusal(tmp_path / "m.gguf")
    os.mkfifo(tmp_path / "pipe.gguf")
    assert "not a regular file" in refusal(tmp_path / "pipe.gguf")


def test_a_download_cut_off_anywhere(tmp_path):
    contents = small_llama()
    contents.keys["tokenizer.ggml.tokens"] = ["a", "bc", "def"]
    path = contents.write(tmp_path / "m.gguf")
    for size in [path.stat().st_size - 1, *range(1200, 0, -1)]:
        os.truncate(path, size)
        assert "cut off" in refusal(path)


def test_rows_at_the_end_of_700_gigabytes(tmp_path):
    rows, last = 700 * 10**9 // 4096, np.arange(1024, dtype=np.float32)
    start = header(1) + entry(dimensions=(1024, rows))
    with (path := tmp_path / "m.gguf").open("wb") as file:
        file.write(start)
        file.seek(len(start) + -len(start) % 32 + (rows - 1) * 4096)
        file.write(last.tobytes())
    weight = read_header(path).tensors["t"]
    for count in (1, 1000):  # copied, and mapped
        np.testing.assert_array_equal(weight.read_floats(rows - count, rows)[-1], last)


def test_a_later_version_of_the_blocks_is_refused(tmp_path):
    contents = small_llama()
    contents.keys["general.quantization_version"] = 3
    assert open_checkpoint(contents.write(tmp_path / "floats.gguf")).tensors
    assert "quantization version 3" in refusal(contents.write(tmp_path / "m.gguf", "Q8_0"))


@pytest.fixture
def shards(tmp_path):
    """Four files, of which the first holds only metadata."""
    small_llama().write(tmp_path / "m.gguf", split_max_tensors=4, small_first_shard=True)
    return sorted(tmp_path.iterdir())


@pytest.mark.parametrize("number", range(4))
def test_any_shard_opens_the_model(number, shards):
    checkpoint = open_checkpoint(shards[number])
    assert build_graph(checkpoint).vocab_size == 40
    for name, values in small_llama().tensors.items():
        np.testing.assert_array_equal(checkpoint.tensors[name].floats(), values)


def test_missing_shard(shards):
    shards[2].unlink()
    assert f"shard {shards[2].name} is missing" in refusal(shards[0])


def test_cut_off_shard(shards):
    os.truncate(shards[3], 1000)
    assert refusal(shards[0]).startswith(f"{shards[3]}: the file is cut off")


def test_shard_under_another_name(shards):
    shards[2].write_bytes(shards[1].read_bytes())
    assert "not shard 3 of 4" in refusal(shards[0])
    assert "-00002-of-00004.gguf" in refusal(shards[1].rename(shards[1].with_name("m.gguf")))


def test_concatenated_shards(shards, tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    assert "4 shards concatenated" in refusal(tmp_path / "m.gguf")
