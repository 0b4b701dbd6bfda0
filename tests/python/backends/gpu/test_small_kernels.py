"""Activations, choices and sums, on a GPU or else with TRITON_INTERPRET=1."""

from types import SimpleNamespace

import pytest
import torch

from runtime.backends.gpu.memory import ExpertRows, Fetch, Mailbox, NormedSum
from runtime.backends.gpu.torch_ops import reference
from runtime.graph.ops import Glu
from support.hybrid import open_device


@pytest.fixture
def device():
    torch.manual_seed(0)
    return open_device("triton")


@pytest.mark.parametrize(
    "glu",
    [
        Glu(slope=1.702, limit=7, shift=1),
        Glu(limit=2, limits_result=True),
        Glu(function="gelu"),
        Glu(function="relu"),
        Glu(gate_cap=4, up_cap=25),
    ],
)
def test_activations_touch_only_their_own_experts(device, glu):
    gate, up = (5 * torch.randn(3, 2, 1100, device=device.place) for _ in range(2))
    gate[0, 0, :2] = torch.tensor([0, 1e-4])
    indices = torch.tensor([[1, 0], [2, 3], [1, 2]], dtype=torch.int32, device=device.place)
    bias = torch.randn(4, 1200, device=device.place)[:, 100:]
    for experts in (None, ExpertRows((3 - indices).float(), indices, range(1, 3), None, bias)):
        found, expected = gate.clone(), gate.clone()
        device.kernels.activate(found, up, glu, found, experts)
        reference.activate(expected, up, glu, expected, experts)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(("block", "local"), [(1, 0), (4, 2)])
@pytest.mark.parametrize("levels", [3, 10**6])
def test_the_best_spans_are_chosen_and_the_earliest_of_equals(device, block, local, levels):
    op = SimpleNamespace(top_k=70, keys=SimpleNamespace(period=2), block=block, local=local)
    seen = torch.tensor([0, 3, 70, 71, 4096, 5000], device=device.place)
    scores = (torch.randn(6, 2, 5000, device=device.place) * levels).round() - 2 * levels
    scores.masked_fill_(torch.arange(5000, device=device.place) >= seen[:, None, None], -torch.inf)
    positions = (2 * block * seen - 1).clamp(min=0).int()
    found, expected = (positions.new_full((6, 140), -1) for _ in range(2))
    device.kernels.choose(op, scores, positions, found)
    reference.choose(op, scores, positions, expected)
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize(("rows", "width"), [(1, 2048), (70, 96)])
def test_experts_are_gathered_into_the_next_norm(device, rows, width):
    def floats(*shape):
        return torch.randn(*shape, device=device.place)

    indices = torch.randint(4, (rows, 3), dtype=torch.int32, device=device.place)
    ticket = torch.tensor([5], dtype=torch.int32, device=device.place)
    mailbox = Mailbox(ticket, ticket, None, None, floats(rows * width), None)
    given = (floats(rows, 3, width), floats(rows, 6), indices, 2, mailbox, 5)
    terms, norm = [floats(rows, width), floats(rows, width).half()], floats(width)
    results = [floats(3, rows, width) for _ in range(2)]
    for kernels, (out, total, normed) in zip((device.kernels, reference), results, strict=True):
        kernels.collect(*given, out, NormedSum(terms, (1.0, 0.5), 0.25, total, norm, 1e-6, normed))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_experts_of_any_size_are_gathered_in_the_order_asked(device):
    sources = [device.shared(9, size, dtype=torch.uint8) for size in (48, 16384, 40000)]
    targets = [torch.zeros(5, x.shape[1], dtype=torch.uint8, device=device.place) for x in sources]
    experts = torch.tensor([1, 8, 0, 5, 3], dtype=torch.int32, device=device.place)[1:]
    device.kernels.gather_experts([x.random_() for x in sources], experts, [y[:4] for y in targets])
    for source, target in zip(sources, targets, strict=True):
        assert torch.equal(target[:4].cpu(), source[[8, 0, 5, 3]]) and not target[4].any()


@pytest.mark.parametrize(("absent", "fetched"), [(0, 0), (1, 0), (2, 1), (4, 1), (5, 2), (8, 3)])
def test_the_link_takes_as_many_absent_experts_as_end_the_layer_soonest(device, absent, fetched):
    routes = torch.arange(16.0, device=device.place)[None]
    indices = torch.arange(8, dtype=torch.int32, device=device.place).flip(0)[None]
    for post in (device.kernels.post, reference.post):
        flags = (device.shared(1, dtype=torch.int32) for _ in range(2))
        mailbox = Mailbox(*flags, *(device.shared(16, dtype=torch.float32) for _ in range(4)))
        places = torch.zeros_like(indices)
        post(routes, routes, indices.clone(), 8 - absent, mailbox, 1, Fetch(3, places))
        left = absent - fetched
        assert places.tolist() == [[-1] * left + [*range(fetched)][::-1] + [-1] * (8 - absent)]
        assert [e for e in mailbox.routes[:8].tolist() if e >= 0] == [*range(left)]


@pytest.mark.parametrize("top_k", [6, 22])
def test_only_absent_guesses_are_sent_and_in_their_order(device, top_k):
    experts = torch.randperm(40, device=device.place)[None, :top_k]
    routes, indices = experts.repeat(1, 2).float(), (39 - experts).int()
    for on_device in (0, 20, 40):
        absent = [e + 1 for e in experts[0, :16].tolist() if 39 - e >= on_device]
        for kernels in (device.kernels, reference):
            words = device.shared(16, dtype=torch.int32)
            kernels.post_guesses(routes, indices, on_device, words)
            indices.tolist()  # waits for the kernel
            assert words.tolist() == absent + [-1] * (16 - len(absent))
