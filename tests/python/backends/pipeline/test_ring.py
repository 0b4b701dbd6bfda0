"""Who may join a ring, and what its wires show. The ranks are threads, on loopback."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from runtime import LLM, ModelError
from runtime.backends.pipeline.link import Link
from runtime.backends.pipeline.ranks import Ranks, read_ranks
from runtime.backends.pipeline.ring import Ring
from support.pipeline_script import free_port
from support.waiting import PATIENCE, wait_until

SECRET = b"a secret"
TOKENS = np.arange(1000, 1064, dtype=np.int32)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def in_thread(stack):
    return stack.enter_context(ThreadPoolExecutor(4)).submit


class Wire:
    """A socket whose sender's frames can be held back, to be passed on as a test likes."""

    def __init__(self, connection):
        self.inner, self.frames, self.holding = connection, [], False

    def sendall(self, data):
        self.frames.append(data)
        if not self.holding:
            self.inner.sendall(data)

    def __getattr__(self, name):
        return getattr(self.inner, name)


@pytest.fixture
def connect(stack):
    def connect():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
        for end in ends:
            stack.enter_context(end).settimeout(PATIENCE)
        return map(Wire, ends)

    return connect


@pytest.fixture
def link_up(connect, in_thread):
    def link_up():
        near, far = connect()
        answering = in_thread(Link, far, SECRET, calling=False)
        return Link(near, SECRET, calling=True), answering.result()

    return link_up


def sealed(link, *messages):
    wire = link.connection
    wire.holding, wire.frames = True, []
    for message in messages:
        link.send(message)
    return wire.frames


def test_the_wire_shows_nothing_of_a_message(link_up, in_thread):
    sender, receiver = link_up()
    rows = np.random.default_rng(0).random((700, 1000), np.float32)  # several frames
    arriving = in_thread(receiver.receive)
    sender.send({"text": "private words", "tokens": TOKENS, "rows": rows[:, ::2], "none": rows[:0]})
    message = arriving.result()
    assert message["text"] == "private words" and message["none"].shape == (0, 1000)
    np.testing.assert_array_equal(message["tokens"], TOKENS)
    np.testing.assert_array_equal(message["rows"], rows[:, ::2])
    seen = b"".join(sender.connection.frames)
    assert not any(plain in seen for plain in (b"private", TOKENS[:4].tobytes(), SECRET))


def flipped(frame, at):
    changed = bytearray(frame)
    changed[at] ^= 1
    return changed


@pytest.mark.parametrize(
    "second",
    [
        lambda frames: frames[0],
        lambda frames: frames[2],
        lambda frames: flipped(frames[1], 3),
        lambda frames: flipped(frames[1], 4),
        lambda frames: flipped(frames[1], 20),
    ],
    ids=["replayed", "reordered", "length changed", "end changed", "body changed"],
)
def test_a_frame_opens_only_whole_and_in_its_place(link_up, second):
    sender, receiver = link_up()
    frames = sealed(sender, {"n": 0}, {"n": 1}, {"n": 2})
    sender.connection.inner.sendall(frames[0] + second(frames))
    assert receiver.receive() == {"n": 0}
    with pytest.raises(ConnectionError, match="not sealed"):
        receiver.receive()


def test_a_frame_does_not_open_on_its_way_back(link_up):
    sender, receiver = link_up()
    receiver.connection.inner.sendall(*sealed(sender, {"n": 0}))
    with pytest.raises(ConnectionError, match="not sealed"):
        sender.receive()


def test_a_recorded_call_cannot_be_made_again(link_up, connect):
    sender, _ = link_up()
    near, far = connect()
    near.sendall(b"".join(sender.connection.frames))
    with pytest.raises(ConnectionError, match="not sealed"):
        Link(far, SECRET, calling=False)
    assert len(far.frames) == 1  # its greeting, and nothing that depends on the secret


def test_strangers_neither_join_nor_hold_up_the_ranks(stack, in_thread, caplog):
    first = Ranks(0, 3, 3, "127.0.0.1", int(free_port()), True, SECRET)
    joining = [in_thread(Ring, first)]
    for secret in (b"a guess", b""):
        with pytest.raises(ModelError, match="same RUNTIME_PIPELINE_KEY"):
            Ring(replace(first, own=1, secret=secret))
    with pytest.raises(ModelError, match="WORLD_SIZE of 3"):
        Ring(replace(first, own=1, count=2))
    stack.enter_context(socket.create_connection((first.address, first.port)))  # says nothing
    stack.enter_context(socket.create_connection((first.address, first.port))).sendall(b"GET /" * 9)
    wait_until(lambda: "not a rank of this version" in caplog.text)

    joining += [in_thread(Ring, replace(first, own=own)) for own in (1, 2)]
    rings = [stack.enter_context(closing(ring.result(PATIENCE))) for ring in joining]
    gathering = [in_thread(ring.gather, {"own": own}) for own, ring in enumerate(rings)]
    assert [facts.result() for facts in gathering] == [[{"own": own} for own in range(3)]] * 3
    socket.create_server((first.address, first.port)).close()  # the port is free again

    rings[1].close()
    with pytest.raises(ModelError, match="lost a rank"):
        rings[0].receive()


@pytest.fixture
def environment(monkeypatch):
    def use(**variables):
        monkeypatch.setattr(os, "environ", {"RANK": "1", "WORLD_SIZE": "2"} | variables)
        return read_ranks()

    return use


def test_ranks_come_from_torchruns_variables(environment):
    host = {"MASTER_ADDR": "127.0.0.1"}
    assert environment(RANK="captain") is environment(RANK="0", WORLD_SIZE="1", **host) is None
    ranks = environment(RANK="2", WORLD_SIZE="4", LOCAL_WORLD_SIZE="2", **host)
    assert ranks == Ranks(2, 4, 2, "127.0.0.1", 29500, True, b"")
    for name, value in (("RANK", "4"), ("RANK", "-1"), ("MASTER_PORT", "70000")):
        with pytest.raises(ValueError, match=name):
            environment(**{name: value}, **host)


@pytest.mark.parametrize("address", ["192.0.2.1", "0.0.0.0", "2001:db8::1"])
@pytest.mark.parametrize("secret", [{}, {"RUNTIME_PIPELINE_KEY": " "}])
def test_beyond_loopback_no_secret_means_no_start(environment, address, secret):
    with pytest.raises(ValueError, match="set RUNTIME_PIPELINE_KEY"):
        environment(MASTER_ADDR=address, **secret)
    with pytest.raises(ValueError, match="set RUNTIME_PIPELINE_KEY"):
        LLM("never looked for.gguf")


def test_ranks_that_all_share_a_host_stay_on_loopback(environment):
    ranks = environment(MASTER_ADDR="192.0.2.1", LOCAL_WORLD_SIZE="2")
    assert (ranks.address, ranks.on_loopback) == ("127.0.0.1", True)


def test_a_secret_from_a_saved_file_is_the_same_and_is_never_shown(environment):
    ranks = environment(MASTER_ADDR="192.0.2.1", RUNTIME_PIPELINE_KEY="\ufeffa secret\r")
    assert (ranks.secret, ranks.on_loopback) == (SECRET, False) and "a secret" not in repr(ranks)
