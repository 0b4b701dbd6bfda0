"""Runs llama.cpp's converter on many folders in one process, since importing it is slow."""

import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch


def convert_with_llama_cpp(tree, jobs):
    """Each job is (folder, output, type)."""
    arguments = [str(part) for job in jobs for part in job]
    result = subprocess.run(
        [sys.executable, "-B", __file__, str(tree), *arguments], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr[-4000:]


def _main(tree, *arguments):
    sys.path[:1] = [tree, str(Path(tree) / "gguf-py")]
    import convert_hf_to_gguf
    from conversion.base import TextModel
    from conversion.deci import DeciModel
    from conversion.deepseek import DeepseekV32Model
    from conversion.dots3 import Dots3NoteModel
    from conversion.gemma import Gemma4Model
    from conversion.mistral import MistralMoeModel
    from gguf import TensorNameMap

    from conversion import base

    # It knows pre-tokenizers by a checksum of published vocabularies; the tiny one is GPT-2's.
    TextModel.get_vocab_base_pre = lambda self, tokenizer: "gpt-2"
    DeciModel.set_vocab = TextModel.set_vocab  # it tells the tokenizer by the vocabulary's size
    DeepseekV32Model.set_vocab = TextModel._set_vocab_gpt2  # it insists on DeepSeek's first token
    Dots3NoteModel.set_vocab = Gemma4Model.set_vocab = TextModel._set_vocab_gpt2
    MistralMoeModel.set_vocab = lambda self: None  # it wants Mistral's tokenizer, and its library
    convert_hf_to_gguf._mistral_common_installed = base._mistral_common_installed = True
    for start in range(0, len(arguments), 3):
        folder, output, kind = arguments[start : start + 3]
        sys.argv[1:] = [folder, "--outfile", output, "--outtype", kind]
        # It would insist on their drafting layers, which transformers does not make.
        config = Path(folder, "config.json").read_text()
        if re.search('qwen3_next|qwen4_exp|qwen3_5|mimo_v2|glm4_moe"', config):
            sys.argv.append("--no-mtp")
        if Path(folder, "params.json").exists():
            sys.argv.append("--mistral-format")
        if Path(output).name.startswith("dspark"):
            sys.argv.append("--dspark")
        with ExitStack() as patches:
            # One architecture's own tensor names would stay in this table for the next.
            patches.enter_context(patch.dict(TensorNameMap.block_mappings_cfg))
            # It was written for these publishers' keys, which transformers now rewrites.
            if re.search(
                "hybrid_(layer|override)_pattern|moe_layers_enum|no_kda_lora|swa_kv_lora", config
            ):
                patches.enter_context(patch("conversion.base.AutoConfig", None))
            convert_hf_to_gguf.main()


if __name__ == "__main__":
    _main(*sys.argv[1:])
