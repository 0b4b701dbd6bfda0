import pytest
import torch
import transformers

from runtime.cli.perplexity import main
from support.tiny_models import tiny_model

TEXT = "The rain in the north falls in thin lines.\nNothing else happens there in the spring."


@pytest.fixture
def perplexity(command, tmp_path):
    def call(*flags, text=TEXT):
        file = tmp_path / "text.txt"
        file.write_text(text, "utf-8-sig", newline="\r\n")
        return command(main, "-m", tiny_model("llama").folder, "-t", 1, "-f", file, *flags)

    return call


def figures(result):
    assert result.status == 0, result.err
    lines = (line.split(": ") for line in result.out.splitlines())
    return {name: float(value.split()[0].rstrip("%")) for name, value in lines}


def reference_logprobs(family, window):
    """What transformers predicts for each scored token, and those tokens."""
    folder = tiny_model(family).folder
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT)["input_ids"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    windows = torch.tensor(tokens).split(window)
    with torch.no_grad():
        logits = torch.cat([model(part[None]).logits[0, :-1] for part in windows])
    return logits.log_softmax(-1), torch.cat([part[1:] for part in windows])


@pytest.mark.parametrize(("flags", "window"), [([], 512), (["-c", 30, "-ub", 7], 30)])
def test_the_figures_match_transformers(perplexity, flags, window):
    ours, targets = reference_logprobs("llama", window)
    theirs, _ = reference_logprobs("granite", window)
    loss = torch.nn.functional.nll_loss
    divergence = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
    expected = {
        "tokens scored": len(targets),
        "perplexity": loss(ours, targets).exp().item(),
        "reference perplexity": loss(theirs, targets).exp().item(),
        "KL divergence": divergence.item(),
        "top-token agreement": 100 * (ours.argmax(-1) == theirs.argmax(-1)).double().mean().item(),
    }
    result = perplexity(*flags, "--reference", tiny_model("granite").folder)
    assert figures(result) == pytest.approx(expected, rel=0.005)


def test_only_the_model_under_test_is_quantized(perplexity):
    plain = figures(perplexity())
    both = figures(perplexity("--quantize", "q8_0", "--reference", tiny_model("llama").folder))
    assert list(plain) == ["tokens scored", "perplexity"]
    assert both["reference perplexity"] == plain["perplexity"] != both["perplexity"]
    assert 0 < both["KL divergence"] < 0.01 and both["top-token agreement"] > 80


def test_a_mistake_is_named(perplexity):
    assert "too short" in perplexity(text="a").err
    assert (
        "600 tokens, but the model's context holds 512"
        in perplexity("-m", tiny_model("granite").folder, "-c", 600, text=TEXT * 20).err
    )
    assert "-c must be" in perplexity("-c", 1).err
    assert "vocabularies" in perplexity("--reference", tiny_model("awkward").folder).err
