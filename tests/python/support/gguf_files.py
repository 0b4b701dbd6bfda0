"""GGUF files read, edited and written with the `gguf` package alone."""

from dataclasses import dataclass, field

import gguf
import numpy as np

_Type = gguf.GGUFValueType


@dataclass
class GgufContents:
    architecture: str
    keys: dict = field(default_factory=dict)
    tensors: dict = field(default_factory=dict)  # float32, [out, in]

    @classmethod
    def read(cls, path):
        reader = gguf.GGUFReader(path)
        keys = {k: f.contents() for k, f in reader.fields.items() if not k.startswith("GGUF.")}
        tensors = {t.name: np.array(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
        return cls(keys.pop("general.architecture"), keys, tensors)

    def update(self, settings):
        """Sets keys under the architecture's prefix; None removes one."""
        self.keys |= {f"{self.architecture}.{key}": value for key, value in settings.items()}
        self.keys = {key: value for key, value in self.keys.items() if value is not None}
        return self

    def write(self, path, matrix_type="F32", **writer_options):
        writer = gguf.GGUFWriter(path, self.architecture, **writer_options)
        for key, value in self.keys.items():
            kind = _Type.UINT32 if type(value) is int else _Type.get_type(value)
            writer.add_key_value(key, value, kind)
        for name, values in self.tensors.items():
            kind = gguf.GGMLQuantizationType[matrix_type if values.ndim > 1 else "F32"]
            blocks = gguf.quantize(np.ascontiguousarray(values, np.float32), kind)
            writer.add_tensor(name, blocks, raw_dtype=kind)
        return finish(writer, path)


def finish(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def small_llama():
    """One layer of random weights, with no vocabulary."""
    shapes = {"token_embd": (40, 64), "output_norm": (64,)}
    layer = {"attn_norm": (64,), "attn_q": (64, 64), "attn_k": (32, 64), "attn_v": (32, 64)}
    layer |= {"attn_output": (64, 64), "ffn_norm": (64,), "ffn_down": (64, 96)}
    layer |= {"ffn_gate": (96, 64), "ffn_up": (96, 64)}
    shapes |= {f"blk.0.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    tensors = {f"{n}.weight": random.standard_normal(s, np.float32) for n, s in shapes.items()}
    return GgufContents("llama", {}, tensors).update(
        {
            "block_count": 1,
            "context_length": 256,
            "embedding_length": 64,
            "attention.head_count": 4,
            "attention.head_count_kv": 2,
            "attention.layer_norm_rms_epsilon": 1e-5,
        }
    )


def with_legacy_latent_layout(contents):
    """A deepseek2 file as converters wrote it before `attn_kv_b` was split."""
    for name in [name for name in contents.tensors if "attn_k_b" in name]:
        keys = contents.tensors.pop(name).transpose(0, 2, 1)
        values = contents.tensors.pop(name.replace("k_b", "v_b"))
        fused = np.concatenate([keys, values], axis=1)
        contents.tensors[name.replace("k_b", "kv_b")] = fused.reshape(-1, fused.shape[-1])
    stored = {key.removeprefix("deepseek2."): value for key, value in contents.keys.items()}
    return contents.update(
        {
            "attention.head_count_kv": stored["attention.head_count"],
            "attention.key_length": stored["attention.key_length_mla"],
            "attention.value_length": stored["attention.value_length_mla"],
            "attention.key_length_mla": None,
            "attention.value_length_mla": None,
        }
    )
