"""DeepSeek V4.1's draft head: against llama.cpp's stored predictions, and in an engine."""

import os
from contextlib import closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest

from runtime.backends.common.options import BackendOptions
from runtime.backends.cpu import CpuBackend
from runtime.backends.cpu.block_head import BlockHeadPlan, CpuBlockHead
from runtime.conversion import quantized, save_gguf
from runtime.engine import Request, Sampling
from runtime.errors import ModelError
from runtime.families import build_graph
from runtime.families.deepseek import dspark
from runtime.loader import Loader
from runtime.locate import open_checkpoint
from runtime.machine import read_machine
from runtime.mtp import with_head_kept
from support.backend_runs import batch_of, worst_error
from support.engine_jobs import FreeRows, complete, finish
from support.machine_tree import write_machine
from support.tiny_deepseek41 import (
    ANCHORS,
    BLOCK,
    STORED,
    VOCABULARY,
    convert,
    llama_cpp_logits,
    write_folder,
)

TOKENS = np.load(STORED)["tokens"].tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("dspark") / "floats", draft=True)


def graphs_of(model, draft=None):
    return dspark.build_draft(draft or dspark.own_draft(model), model, build_graph(model))


@contextmanager
def head_of(graphs, **options):
    options = BackendOptions(**{"threads": 1, "context": 256, "chunk": 64} | options)
    with closing(CpuBackend(graphs.model, options)) as model:
        plan = BlockHeadPlan(graphs, options, model.plan)
        with closing(CpuBlockHead(plan, model)) as head:
            yield model, head


def errors_of(graphs, **options):
    """Of the logits, and of the confidences."""
    blocks, pages = [], [1, 0]
    with head_of(graphs, **options) as (model, head):
        for start, anchor in zip((0, *ANCHORS), ANCHORS, strict=False):
            model.step(batch := batch_of((TOKENS[start:anchor], start, pages)))
            head.note(batch)
            block = [TOKENS[anchor], *[head.filler] * (BLOCK - 1)]
            blocks.append(head.blocks(batch_of((block, anchor, pages))))
    logits, confidences = map(np.concatenate, zip(*blocks, strict=True))
    expected = np.load(STORED)["drafts"].astype(np.float32).reshape(-1, VOCABULARY)
    return (
        worst_error(logits.reshape(expected.shape), expected),
        abs(confidences - np.load(STORED)["confidences"]).max(),
    )


@pytest.mark.parametrize("layout", ["one shard", "three shards", "two nodes"])
def test_matches_llama_cpp(folder, layout, tmp_path):
    options = {"tensor_parallel": 3} if layout == "three shards" else {}
    if layout == "two nodes":
        options = {"threads": 2, "machine": read_machine(write_machine(tmp_path / "m", [1, 1]))}
    assert max(errors_of(graphs_of(open_checkpoint(folder)), **options)) < 0.01


def test_from_llama_cpp_s_files(llama_cpp_dir, tmp_path):
    files = convert(llama_cpp_dir, write_folder(tmp_path / "packed", packed=True, draft=True))
    model, draft = (quantized(open_checkpoint(file), "f32") for file in files)
    assert max(errors_of(graphs_of(model, draft))) < 0.01


@pytest.fixture(scope="module")
def converted(folder):
    source = open_checkpoint(folder)
    parts = with_head_kept(source, build_graph(source), folder.with_name("m.gguf"))
    for part, path in parts:
        save_gguf(quantized(part, "f32"), path)
    return [path for _, path in parts]


def test_convert_writes_it_beside_the_model(converted):
    assert [path.name for path in converted] == ["m.gguf", "dspark-m.gguf"]
    assert max(errors_of(graphs_of(*map(open_checkpoint, converted)))) < 0.01


@pytest.mark.skipif("LLAMA_CPP_BIN" not in os.environ, reason="needs llama.cpp's binaries")
@pytest.mark.usefixtures("llama_cpp_dir")
def test_llama_cpp_runs_our_file(converted):
    drafts = llama_cpp_logits(converted[0], TOKENS, converted[1])[1]
    rows = (
        x.astype(np.float32).reshape(-1, VOCABULARY) for x in (drafts, np.load(STORED)["drafts"])
    )
    assert worst_error(*rows) < 0.001


@pytest.mark.parametrize("part", ["the Markov head", "the filler", "the layers read"])
def test_fails_with_a_change_to(folder, part):
    model = open_checkpoint(folder)
    draft = dspark.own_draft(model)
    if part == "the layers read":
        draft = replace(draft, metadata={**draft.metadata, "dflash.target_layers": [3, 5, 7]})
    graphs = graphs_of(model, draft)
    if part == "the Markov head":
        halved = {name: op * 0.5 for name, op in graphs.markov.outputs.items()}
        graphs = graphs._replace(markov=graphs.markov.with_outputs(halved))
    elif part == "the filler":
        graphs = graphs._replace(filler=6)
    assert errors_of(graphs)[0] > 0.05


def opened(path, speculate, **options):
    usual = {"threads": 1, "context": 512, "chunk": 32, "deterministic": True, "device": "cpu"}
    return closing(Loader(model=path, speculate=speculate, **usual | options).responder().engine)


def watch(engine, observe):
    """Hands each block's position, first token and logits to `observe`, which may change those."""
    backend, engine._speculator.costs = engine._head._backend, FreeRows()
    real = backend.blocks

    def blocks(batch):
        logits, confidences = real(batch)
        for seen in zip(batch.past.tolist(), batch.tokens[::BLOCK].tolist(), logits, strict=True):
            observe(*seen)
        return logits, confidences

    backend.blocks = blocks


@pytest.mark.parametrize("right", [0, 2, BLOCK])
def test_replies_are_those_of_plain_decoding(folder, right):
    greedy, seeded = (Sampling(temperature=t, seed=7, max_tokens=24) for t in (0, 0.9))
    asked = [Request(TOKENS[:55], greedy), Request(TOKENS[5:55], seeded)]
    with opened(folder, "off") as engine:
        expected = [finish(engine, engine.submit(request))[0] for request in asked]
    texts = [[*request.prompt, *reply] for request, reply in zip(asked, expected, strict=True)]
    after = {(at, t[at]): t[at + 1 : at + 1 + right] for t in texts for at in range(len(t))}

    def dictate(at, token, logits):
        for row, following in zip(logits, after[at, token], strict=False):
            row[following] = 1e4

    with opened(folder, "mtp") as engine:
        watch(engine, dictate)
        jobs = [engine.submit(request) for request in asked]
        assert [finish(engine, job)[0] for job in jobs] == expected
        stats = engine.stats()
    assert stats.drafted_tokens > 30
    assert abs(stats.accepted_tokens - 46 * right / (right + 1)) < 4


def test_guesses_depend_on_the_text_alone(folder):
    """Not on skipped rows, a page's end, a cache hit, rejected guesses or a neighbour."""
    prompt = (TOKENS * 3)[:185]

    def guesses(earlier=None, neighbour=None, **options):
        seen = {}
        with opened(folder, "mtp", **options) as engine:
            if earlier:
                complete(engine, earlier, 3)
            watch(engine, lambda at, token, logits: seen.update({(at, token): logits.copy()}))
            sampling = Sampling(temperature=0, max_tokens=12)
            jobs = [engine.submit(Request(p, sampling)) for p in filter(None, (neighbour, prompt))]
            text = prompt + [finish(engine, job)[0] for job in jobs][-1]
        return text, seen

    text, plain = guesses(all_rows=True)
    with head_of(graphs_of(open_checkpoint(folder)), chunk=256, deterministic=True) as (
        model,
        head,
    ):
        model.step(batch := batch_of((text[:190], 0, range(4))))
        head.note(batch)
        alone = head.blocks(batch_of(([text[190], *[head.filler] * 4], 190, range(4))))[0][0]
    np.testing.assert_array_equal(plain[190, text[190]], alone)
    for options in ({}, {"earlier": prompt[:183]}, {"neighbour": prompt[1:]}):
        seen = guesses(**options)[1]
        shared = seen.keys() & plain.keys()
        assert len(shared) > 8
        for key in shared:
            np.testing.assert_array_equal(seen[key], plain[key])


def test_more_sequences_draft_at_once_than_a_page_has_tokens(folder):
    with opened(folder, "mtp", context=8192, chunk=512, max_sequences=70) as engine:
        sampling = Sampling(temperature=0, max_tokens=3)
        jobs = [engine.submit(Request([first, 4], sampling)) for first in range(70)]
        assert [len(finish(engine, job)[0]) for job in jobs] == [3] * 70
        assert engine.stats().drafted_tokens >= 70


def test_auto_takes_the_folder_s_head_or_a_file_s(folder, converted):
    for path, draft in ((folder, None), converted):
        with opened(path, None, model_draft=draft) as engine:
            seen = []
            watch(engine, lambda at, *_, seen=seen: seen.append(at))
            complete(engine, TOKENS[:9], 4)
            assert seen


def test_a_model_that_serves_embeddings_leaves_out_a_named_head(converted):
    with opened(converted[0], None, model_draft=converted[1], embeddings=True) as engine:
        assert engine._head is None
        assert len(complete(engine, TOKENS[:9], 4)[0]) == 4


def test_another_model_s_head_is_refused(converted):
    model, draft = map(open_checkpoint, converted)
    for key, value, message in (
        ("hyper_connection.single_pass", False, "only DeepSeek V4.1's"),
        ("target_layers", [3, 6, 40], "reads the layers"),
        ("target_layers", [6, 7], "fc.weight has shape"),
    ):
        with pytest.raises(ModelError, match=message):
            graphs_of(model, replace(draft, metadata={**draft.metadata, f"dflash.{key}": value}))
