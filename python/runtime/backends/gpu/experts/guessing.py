"""Tells the CPU which experts the next layer will likely pick, for it to fetch during attention.

The residual stream changes little from one layer to the next, so the guess is that layer's own norm
and router on this layer's stream. It runs while the device would wait for the CPU.
"""

from typing import Any

import torch

from runtime.backends.gpu.device import Device
from runtime.backends.gpu.dispatch.products import Products
from runtime.backends.gpu.experts.residency import Residency
from runtime.backends.gpu.memory import Mailbox
from runtime.backends.gpu.plan import HybridPlan

_MAX_ROWS = 8  # with more, what can be fetched ahead is a small part of the whole
# Of a layer's experts. With more resident the device seldom waits, and a guess would delay it.
_MAX_RESIDENT = 0.75


class ExpertGuesser:
    def __init__(
        self,
        plan: HybridPlan,
        device: Device,
        products: Products,
        residency: Residency,
        mailbox: Mailbox,
    ) -> None:
        self._plan, self._kernels, self._products = plan, device.kernels, products
        self._residency, self._words = residency, mailbox.guesses
        routes = [op.route for op in plan.spec.experts]
        width = max(x.width for route in routes for x in route.logits.inputs)
        count, top_k = max(plan.counts), max(route.top_k for route in routes)

        def row(width: int, dtype: torch.dtype) -> torch.Tensor:
            return torch.ones(1, width, dtype=dtype, device=device.place)

        self._normed, self._logits = row(width, torch.float16), row(count, torch.float32)
        self._routes, self._indices = row(2 * top_k, torch.float32), row(top_k, torch.int32)
        self._picks, self._live = row(count, torch.int32)[0], row(1, torch.int32)[0]  # unread

    def guess(self, layer: int, router: list[Any]) -> None:
        """For the first row. `router` is as in `StartExperts`."""
        stream, norm, eps, stack, first, logit_bias, bias = router
        count, present = self._plan.counts[layer], self._residency.present[layer]
        if len(stream) > _MAX_ROWS or present >= _MAX_RESIDENT * count:
            return
        rule = self._plan.spec.experts[layer].route
        normed, logits = self._normed[:, : stream.shape[1]], self._logits[:, :count]
        chosen = self._routes[:, : 2 * rule.top_k], self._indices[:, : rule.top_k]
        self._kernels.combine([stream[:1]], (1.0,), None, None, norm, eps, normed)
        weight = stack.row_range(first, first + count)
        self._products.linear(normed[:, None], weight, logit_bias, logits[:, None])
        tables = (self._residency.indices[layer], self._picks, self._live)
        self._kernels.route(logits, rule, bias, *tables, *chosen)
        self._kernels.post_guesses(*chosen, present, self._words[layer])
