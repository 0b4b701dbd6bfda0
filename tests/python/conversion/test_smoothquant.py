import json
import shutil
import sys
from functools import partial

import numpy as np
import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file, save_file

from runtime import LLM
from runtime.checkpoint.hf.names import gguf_name
from runtime.cli import convert
from runtime.conversion import quantized, save_gguf
from runtime.conversion.calibration import activation_peaks
from runtime.conversion.smoothquant import save_w8a8
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.locate import open_checkpoint
from support.logits import logits_of, row_errors
from support.tiny_models import tiny_model

TOKENS = np.random.default_rng(0).integers(270, size=128).tolist()


def to_w8a8(source, output, tokens=TOKENS, progress=None):
    model = open_checkpoint(source)
    save_w8a8(model, output, partial(activation_peaks, build_graph(model), [], tokens), progress)
    return open_checkpoint(output)


def median_error(checkpoint, name):
    model = tiny_model(name)
    (logits,) = logits_of(checkpoint, model.tokens, 128, threads=1)
    return np.median(row_errors(logits, model.logits))


def edit_tensors(source, folder, edit):
    tensors = load_file(shutil.copytree(source, folder) / "model.safetensors")
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["llama", "granitemoe-shared", "qwen3", "v2", "v3", "v3-unusual"])
def test_calibration_sees_what_transformers_does(name):
    tiny, expected = tiny_model(name), {}
    model = open_checkpoint(tiny.folder)

    def note(path, module, inputs, output):
        values = output if path.endswith("norm") else inputs[0]
        role = gguf_name(f"{path}.weight", model.conventions.folder_names)
        expected[role] = values.flatten(0, -2).abs().amax(0).numpy()

    config = json.loads((tiny.folder / "config.json").read_text())
    kind = config.pop("model_type").replace("kimi_k2", "deepseek_v3")
    config = transformers.AutoConfig.for_model(kind, **config)
    reference = transformers.AutoModelForCausalLM.from_pretrained(tiny.folder, config=config)
    for path, module in reference.named_modules():
        if path.endswith(("norm", "down_proj")):
            module.register_forward_hook(partial(note, path))
    with torch.no_grad():
        reference(torch.tensor([tiny.tokens]))

    peaks = activation_peaks(build_graph(model), tiny.tokens[:1], tiny.tokens[1:])
    assert "output_norm.weight" in expected
    for role, values in expected.items():
        np.testing.assert_allclose(peaks[model.tensors[role]], values, rtol=1e-3, err_msg=role)


@pytest.mark.parametrize(
    "name", ["llama", "llama3", "mixtral", "granitemoe-shared", "qwen3moe-unusual", "v3"]
)
def test_the_model_survives(name, tmp_path):
    model = to_w8a8(tiny_model(name).folder, tmp_path / "out")
    downs = [w.type for role, w in model.tensors.items() if "ffn_down" in role and w.shape[1:]]
    assert set(downs) == {"W8A8"}
    assert median_error(model, name) < 0.06
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


def test_outlying_channels_cost_nothing(tmp_path):
    def exaggerate(tensors):  # without changing the function
        for name, tensor in tensors.items():
            if "layernorm" in name or "up_proj" in name:
                tensor[::16] *= 100
            if name.endswith("proj.weight") and "o_proj" not in name:
                tensor[:, ::16] /= 100

    source = edit_tensors(tiny_model("llama").folder, tmp_path / "source", exaggerate)
    assert median_error(to_w8a8(source, tmp_path / "smoothed"), "llama") < 0.06
    assert median_error(quantized(open_checkpoint(source), "q8_0"), "llama") > 0.2


def error_in_transformers(folder, name):
    tiny = tiny_model(name)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        logits = model(torch.tensor([tiny.tokens])).logits[0].numpy()
    return np.median(row_errors(logits, tiny.logits))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_transformers_runs_the_folder(name, tmp_path):
    to_w8a8(tiny_model(name).folder, tmp_path)
    assert error_in_transformers(tmp_path, name) < 0.06


@pytest.mark.parametrize("name", ["mixtral", "granitemoe-shared", "qwen3moe-unusual", "v3"])
def test_compressed_tensors_unpacks_the_same_model(name, tmp_path):
    """transformers itself takes no int8 experts, so it is given them as floats."""
    folder = to_w8a8(tiny_model(name).folder, tmp_path / "w8a8").path
    config = json.loads((folder / "config.json").read_text())
    quantization = QuantizationConfig.model_validate(config.pop("quantization_config"))
    compressor = BaseCompressor.get_value_from_registry(quantization.format)

    def unpack(tensors):
        for key in [key for key in tensors if f"{key}_scale" in tensors]:
            codes, scales = tensors[key], tensors.pop(f"{key}_scale")
            parts = {"weight": codes.flatten(0, -2), "weight_scale": scales.flatten(0, -2)}
            unpacked = compressor.decompress(parts, quantization.config_groups["group_0"])
            tensors[key] = unpacked["weight"].reshape(codes.shape)

    floats = edit_tensors(folder, tmp_path / "floats", unpack)
    (floats / "config.json").write_text(json.dumps(config))
    assert error_in_transformers(floats, name) < 0.06


@pytest.mark.parametrize(
    ("name", "down", "up"),
    [
        ("llama", "down_proj", "up_proj"),
        ("mixtral", "w2", "w3"),
        ("granitemoe-shared", "output_linear", "input_linear"),
    ],
)
def test_smoothing_version_1_still_opens(name, down, up, tmp_path):
    """It kept each down projection's vector beside it, and the up projection undivided."""

    def unfold(tensors):
        torch.manual_seed(0)
        for key in [key for key in tensors if key.endswith(f"{down}.weight")]:
            *experts, _, width = tensors[key].shape
            vector = tensors[f"{key}_smoothing"] = 2.0 ** torch.randint(-3, 4, (*experts, width))
            tensors[f"{key.replace(down, up)}_scale"][..., -width:, 0] *= vector
            if (bias := key.replace(f"{down}.weight", f"{up}.bias")) in tensors:
                tensors[bias] *= vector

    new = to_w8a8(tiny_model(name).folder, tmp_path / "new")
    config = json.loads((new.path / "config.json").read_text())
    assert config["quantization_config"]["smoothing_version"] == 2
    config["quantization_config"]["smoothing_version"] = 1
    (edit_tensors(new.path, tmp_path / "old", unfold) / "config.json").write_text(
        json.dumps(config)
    )
    old = open_checkpoint(tmp_path / "old")
    assert old.tensors.keys() == new.tensors.keys()
    for role, weight in old.tensors.items():
        np.testing.assert_array_equal(weight.floats(), new.tensors[role].floats(), role)


def test_ctrl_c_leaves_nothing(tmp_path):
    def interrupt(*report):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        to_w8a8(tiny_model("llama").folder, tmp_path / "out", progress=interrupt)
    assert not list(tmp_path.iterdir())


def test_refusals(tmp_path):
    source, output = tiny_model("llama").folder, tmp_path / "out"
    save_gguf(open_checkpoint(source), tmp_path / "m.gguf")
    done = to_w8a8(source, tmp_path / "done").path
    broken = edit_tensors(
        source, tmp_path / "nan", lambda t: t["model.embed_tokens.weight"].fill_(np.nan)
    )
    before = set(tmp_path.rglob("*"))
    for arguments, cause in [
        ((source, done), "exists already"),
        ((source, tmp_path / "m.gguf"), "exists already"),
        ((source, tmp_path / "no/out"), "No such file"),
        ((tmp_path / "m.gguf", output), "folder of floats"),
        ((done, output), "folder of floats"),
        ((tiny_model("awkward").folder, output), "multiple of 32"),
        ((broken, output), "not finite"),
        ((source, output, [1, 2]), "has 2 tokens; 64 are needed"),
    ]:
        with pytest.raises((ModelError, ValueError), match=cause):
            to_w8a8(*arguments)
    assert set(tmp_path.rglob("*")) == before


def test_the_command(tmp_path, monkeypatch, capsys):
    (text := tmp_path / "text").write_text("the thin line\r\n" * 80, "utf-16")
    command = [
        "convert",
        str(tiny_model("llama").folder),
        "-o",
        str(tmp_path / "out"),
        "--type=W8A8",
    ]
    monkeypatch.setattr(sys, "argv", command)
    with pytest.raises(SystemExit):
        convert.main()
    assert "--calibration" in capsys.readouterr().err

    command += ["--calibration", str(text)]
    convert.main()
    with LLM(tmp_path / "out", threads=1) as llm:
        assert llm.tokenizer.decode(llm.tokenizer.encode("the")) == "the"
        assert np.isfinite(llm.logits([1, 2, 3])).all()
