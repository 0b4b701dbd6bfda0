"""Residual connections that carry several streams. Each is a `Residual` for `decoder`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

from runtime.checkpoint import views
from runtime.families.common.blocks import Branch
from runtime.families.common.reader import ModelReader
from runtime.graph import ops
from runtime.graph.ops import Op
from runtime.graph.ops.basic import expect, expect_shape
from runtime.graph.ops.streams import MAX_STREAMS


@dataclass(frozen=True)
class _Copies:
    """Streams that all start as the embedding."""

    streams: Op
    count: int

    @classmethod
    def start(cls, model: ModelReader, x: Op) -> Self:
        count = model.settings.integer("hyper_connection.count", least=2)
        expect(count <= MAX_STREAMS, f"{count} residual streams")
        return cls(ops.Concat((x,) * count), count)

    def on_outputs(self) -> Self:
        return replace(self, streams=ops.OutputRows(self.streams))

    @property
    def width(self) -> int:
        return self.streams.width // self.count


@dataclass(frozen=True)
class HyperConnections(_Copies):
    """DeepSeek V4's. At the end the streams are weighed if the model has `output_hc_fn`."""

    def through(self, layer: ModelReader, name: str, branch: Branch) -> HyperConnections:
        weights = self._weights(layer, f"hc_{name}")
        result = branch(layer, layer.norm(f"{name}_norm", self._read(weights)))
        to_write = ops.Slice(weights, range(self.count, weights.width))
        return replace(self, streams=ops.WriteStreams(self.streams, result, to_write))

    def final(self, model: ModelReader) -> Op:
        if "output_hc_fn" in model:
            return model.norm("output_norm", self._read(self._weights(model, "output_hc")))
        return model.norm("output_norm", mean_of_streams(self.streams, self.count))

    def _weights(self, layer: ModelReader, name: str) -> Op:
        projection, scale, bias = (layer.weight(f"{name}_{p}") for p in ("fn", "scale", "base"))
        eps = layer.settings.number("hyper_connection.epsilon", above=0)
        iterations = layer.settings.integer("hyper_connection.sinkhorn_iterations")
        return ops.HyperWeights(
            self.streams, self.count, projection, scale, bias, layer.norm_eps, eps, iterations
        )

    def _read(self, weights: Op) -> Op:
        return ops.ReadStreams((self.streams,), ops.Slice(weights, range(self.count)), self.width)


@dataclass(frozen=True)
class LaggedConnections(HyperConnections):
    """DeepSeek V4.1's: a branch reads by the weights of the one before, and the first one copy."""

    earlier: Op | None = None

    def through(self, layer: ModelReader, name: str, branch: Branch) -> LaggedConnections:
        weights = self._weights(layer, f"hc_{name}")
        result = branch(layer, layer.norm(f"{name}_norm", self._joined()))
        to_write = ops.Slice(weights, range(self.count, weights.width))
        streams = ops.WriteStreams(self.streams, result, to_write)
        return replace(self, streams=streams, earlier=weights)

    def on_outputs(self) -> Self:
        return replace(super().on_outputs(), earlier=self.earlier and ops.OutputRows(self.earlier))

    def final(self, model: ModelReader) -> Op:
        return model.norm("output_norm", self._joined())

    def _joined(self) -> Op:
        if self.earlier:
            return self._read(self.earlier)
        return ops.Slice(self.streams, range(self.width))


@dataclass(frozen=True)
class GatedStreams(_Copies):
    """Qwen's: a low-rank gate on every value of the normalised streams, in place of each norm."""

    def through(self, layer: ModelReader, name: str, branch: Branch) -> GatedStreams:
        normed = self._normed(layer, f"hc_{name}")
        result = branch(layer, self._read(layer, f"hc_{name}", normed))
        weights = ops.sigmoid(layer.linear(f"hc_{name}_inject", normed)) * 2
        return replace(self, streams=ops.WriteStreams(self.streams, result, weights))

    def final(self, model: ModelReader) -> Op:
        return self._read(model, "output_hc", self._normed(model, "output_hc"))

    def _normed(self, layer: ModelReader, name: str) -> Op:
        """Divided by the number of streams, as all that read it would have to be."""
        return norm_each_stream(layer, f"{name}_norm", self.streams, self.count, 1 / self.count)

    def _read(self, layer: ModelReader, name: str, normed: Op) -> Op:
        logits = layer.linear(f"{name}_up", ops.silu(layer.linear(f"{name}_down", normed)))
        return ops.ReadStreams((normed,), logits, self.width)


@dataclass(frozen=True)
class BankedResiduals:
    """Kimi K3's: each branch attends to the sums of earlier blocks of layers, and to its own."""

    running: Op
    bank: tuple[Op, ...] = ()

    @classmethod
    def start(cls, model: ModelReader, x: Op) -> BankedResiduals:
        return cls(x)

    def through(self, layer: ModelReader, name: str, branch: Branch) -> BankedResiduals:
        result = branch(layer, self._read(layer, name))
        block = layer.settings.integer("attn_res.block_size", least=1)
        if name == "attn" and (layer.settings.layer or 0) % block == 0:
            return BankedResiduals(result, (*self.bank, self.running))
        return replace(self, running=self.running + result)

    def on_outputs(self) -> BankedResiduals:
        return BankedResiduals(ops.OutputRows(self.running), tuple(map(ops.OutputRows, self.bank)))

    def final(self, model: ModelReader) -> Op:
        return self._read(model, "output")

    def _read(self, layer: ModelReader, name: str) -> Op:
        x, parts = self.running, (self.running, *self.bank)
        scores = ops.StreamScores(parts, layer.weight(f"{name}_res_score"), layer.norm_eps)
        return layer.norm(
            f"{name}_norm", ops.ReadStreams(parts, scores, x.width) if self.bank else x
        )


def mean_of_streams(streams: Op, count: int) -> Op:
    width = streams.width // count
    each = (ops.Slice(streams, range(i, i + width)) for i in range(0, streams.width, width))
    return ops.Add(tuple(each)) * (1 / count)


def norm_each_stream(layer: ModelReader, name: str, x: Op, count: int, factor: float = 1) -> Op:
    """Each has its own weights, which a file keeps in one vector or in a row for each."""
    weight = layer.weight(name)
    if weight.shape != (count, x.width // count):
        expect_shape(weight, x.width)
    by_stream = views.refolded(weight, count, x.width // count)
    return ops.RmsNorm(x, views.mapped(by_stream, lambda values: values * factor), layer.norm_eps)
