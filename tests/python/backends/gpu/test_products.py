"""Whichever kernels a product's size selects, the result is that of plain arithmetic."""

import pytest
import torch

from runtime.backends.gpu.dispatch.products import Products
from runtime.backends.gpu.memory import Lists
from runtime.backends.gpu.spec import Store
from runtime.backends.gpu.torch_ops import reference
from support.hybrid import open_device, stack_of

LINES, COLUMNS = 272, 256


@pytest.fixture(params=["hybrid-cpu", "cuda"])
def device(request):
    torch.manual_seed(0)
    device = open_device(request.param)
    yield device
    device.close()


def products_on(device):
    """With room to unpack one matrix and a bit."""
    scratch = torch.empty(3 * LINES * COLUMNS, dtype=torch.uint8, device=device.place)
    return Products(device.kernels, scratch)


def assert_is_gated(out, x, gates, ups):
    gate, up = (torch.einsum("rsc,rslc->rsl", x.float(), weights) for weights in (gates, ups))
    expected = torch.nn.functional.silu(gate) * up
    assert (out - expected).norm() <= 2**-9 * expected.norm()


@pytest.mark.parametrize("gate_type", ["Q4_K", "Q8_0"])
@pytest.mark.parametrize("rows", [1, 3, 9, 65, 513])
def test_a_gated_linear_layer(device, rows, gate_type):
    gate = stack_of(gate_type, 2, LINES, COLUMNS, device.place, 0)
    up = stack_of("Q4_K", 2, LINES, COLUMNS, device.place, 1)
    x = torch.randn(rows, 2, COLUMNS, device=device.place).half()
    out = torch.full((rows, 2, LINES), torch.nan, device=device.place)
    products_on(device).linear(x, up, None, out, gate=gate)
    assert_is_gated(out, x, *(reference._floats(weight)[None] for weight in (gate, up)))


@pytest.mark.parametrize("gate_type", ["Q4_K", "Q8_0"])
@pytest.mark.parametrize("rows", [1, 30, 400])
def test_gated_experts(device, rows, gate_type):
    gate = stack_of(gate_type, 2, LINES, COLUMNS, device.place, 0)
    up = stack_of("Q4_K", 2, LINES, COLUMNS, device.place, 1)
    x = torch.randn(rows, 1, COLUMNS, device=device.place).half()
    out = torch.full((rows, 1, LINES), torch.nan, device=device.place)
    picks = torch.randint(2, (rows, 1), dtype=torch.int32, device=device.place)
    if rows == 1:
        products_on(device).picked(x, up, out, Store.SET, picks, gate)
    else:
        lists = Lists(picks.new_zeros(rows, 2), picks.new_zeros(2), rows // 2)
        device.kernels.list_choices(picks, lists.choices, lists.lengths)
        products_on(device).listed(x, up, out, Store.SET, lists, gate)
    assert_is_gated(out, x, *(reference._floats(weight)[picks] for weight in (gate, up)))
