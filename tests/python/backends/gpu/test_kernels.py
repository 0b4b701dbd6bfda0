"""The Triton kernels, on a GPU or else with TRITON_INTERPRET=1, against the CPU's decoders."""

import numpy as np
import pytest
import torch

from runtime import _native
from runtime.backends.common.formats import FORMATS, codebook_of
from runtime.backends.gpu.memory import Arena, Packed
from runtime.backends.gpu.spec import Store
from runtime.backends.gpu.torch_ops import reference
from support.hybrid import hybrid, logits_of, open_device, tiny_graph
from support.logits import row_errors
from support.tiny_models import tiny_model

ROWS = 24


def random_packed(name, columns, skipped, place):
    """Two matrices of random bytes, redrawn until every weight is of a size that halves hold."""
    random, format = np.random.default_rng(0), FORMATS[name]
    data = np.zeros((4, format.packed_bytes(1, 16, columns, skipped)), np.uint8)
    layout = (_native.select_kernels(""), format, columns, skipped, codebook_of(name))
    for _ in range(4000):
        places = random.integers(data.size, size=max(2, data.size // 1000))
        trial = data.copy()
        trial.flat[places] = random.integers(256, size=len(places))
        if np.abs(_native.unpack(*layout, trial)).max() < 1000:
            data = trial
    codebook = Arena(torch.empty(1 << 14, dtype=torch.uint8, device=place)).codebook(name)
    stack = torch.from_numpy(data).view(2, -1).to(place)
    return Packed(stack, name, ROWS, columns, skipped, codebook)


@pytest.mark.parametrize("name", FORMATS)
def test_every_form_is_read(name):
    device = open_device("triton")
    span = FORMATS[name].source_columns
    # Where a span has several blocks, the slice starts and ends inside one.
    columns, skipped = (span + 32, 32) if span > 32 else (96, 0) if span > 1 else (77, 0)
    weight = random_packed(name, columns, skipped, device.place)
    expected = reference._floats(weight)
    assert (expected != 0).float().mean() > 0.3

    scratch = torch.empty(1 << 16, dtype=torch.uint8, device=device.place)
    unpacked = device.kernels.unpack(weight, scratch)[:, :columns, :ROWS].transpose(1, 2)
    torch.testing.assert_close(unpacked.float(), expected, rtol=2**-10, atol=1e-4)

    x = torch.randn(1, 2, columns, device=device.place)
    out = torch.full((1, 2, ROWS), torch.nan, device=device.place)
    device.kernels.gemv(x, weight, out, Store.SET)
    terms = x[0, :, None].double() * expected
    assert ((out[0] - terms.sum(2)).abs() <= 1e-5 * terms.abs().sum(2) + 1e-30).all()


@pytest.mark.parametrize(("name", "kv_type"), [("awkward", "f16"), ("v3-unusual", "q8_0")])
def test_a_model_gives_what_it_does_with_the_torch_kernels(name, kv_type):
    tokens = tiny_model(name).tokens
    options = {"resident_share": 0.3, "streamed": 0.5, "tensor_parallel": 2, "kv_type": kv_type}
    results = []
    for device in ("triton", "hybrid-cpu"):
        with hybrid(tiny_graph(name), device, chunk=68, **options) as backend:
            start = logits_of(backend, tokens[:68], 68)
            results.append(np.vstack([start, logits_of(backend, tokens[68:], 1, past=68)]))
    assert np.median(row_errors(*results)) < 0.01
