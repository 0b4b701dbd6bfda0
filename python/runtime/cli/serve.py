"""`python -m runtime.serve`"""

import logging
import re
import resource
import signal
from argparse import ArgumentTypeError, Namespace
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.backends.pipeline.backend import PipelineBackend
from runtime.cli import flags
from runtime.cli.common import Parser, progress_bars
from runtime.cli.keys import key_list, read_keys
from runtime.cli.screen import note
from runtime.engine.engine import MAX_QUEUE
from runtime.engine.sampling import overlay
from runtime.graph.backend import MAX_SEQUENCES, Backend
from runtime.server.listener import is_loopback, listen, url_of

if TYPE_CHECKING:
    from runtime.server.runner import Runner


def main() -> None:
    args = _parse_flags()
    loader, sampling = flags.loader_from(args, several_adapters=True), flags.sampling_from(args)
    loader.work_if_later_rank()
    keys = read_keys(args.api_key, args.api_key_file)
    _allow_many_connections()
    listener = listen(args.host, args.port)
    url, local = url_of(listener), is_loopback(listener)
    if not local and not keys:
        note(f"warning: anyone who can reach {url} can use the model; set --api-key")

    # Imported only now, so that a bad flag or a busy port is reported at once.
    from runtime.server.guard import Access
    from runtime.server.runner import Runner
    from runtime.server.service import Service

    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("runtime.server").setLevel(logging.INFO)
    service = Service()
    access = Access(keys, args.cors_origins, local)
    with ExitStack() as after_serving, Runner(service, listener, access) as runner:
        note(f"Listening on {url}; loading the model")
        with progress_bars() as progress:
            responder = loader.responder(progress, max_queue=args.max_queue)
        after_serving.callback(responder.engine.close)
        name, defaults = args.alias or responder.name, overlay(responder.defaults, sampling)
        if name in responder.inputs.adapters:
            raise ValueError(
                f"the model and an adapter are both named {name}; choose another with -a"
            )
        note(f"{name}: {responder.engine.backend.describe()}")
        _drain_on_signals(runner)
        service.open(replace(responder, name=name, defaults=defaults))
        note(f"Ready at {url}")
        _serve(runner, responder.engine.backend)


def _allow_many_connections() -> None:
    """Each takes a descriptor, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _serve(runner: "Runner", backend: Backend) -> None:
    """A pipeline that has lost a rank can never answer again, so its server exits."""
    if not isinstance(backend, PipelineBackend):
        return runner.wait()
    backend.ring.on_loss = runner.drain
    backend.ring.check()
    runner.wait()
    backend.ring.check()


def _drain_on_signals(runner: "Runner") -> None:
    def drain(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        runner.drain()
        note("Finishing the requests in progress; a second signal ends them")

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, drain)


def _port(text: str) -> int:
    if (port := flags.at_least(0)(text)) > 65535:
        raise ArgumentTypeError(f"needs a number from 0 to 65535, not {text!r}")
    return port


def _origins(text: str) -> tuple[str, ...]:
    origins = tuple(origin.strip().rstrip("/").lower() for origin in text.split(","))
    for origin in origins:
        if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s]+", origin):
            raise ArgumentTypeError(f"needs origins such as https://example.com, not {origin!r}")
    return origins


def _parse_flags() -> Namespace:
    parser = Parser(
        "python -m runtime.serve",
        description="Serve a model with OpenAI's and Anthropic's APIs, and a chat page.",
    )
    add = parser.add_argument_group("server").add_argument
    add("--host", default="127.0.0.1", help="default: %(default)s")
    add("--port", type=_port, default=8080, help="0 takes any free one; default: %(default)s")
    add(
        "--api-key",
        type=key_list,
        action="extend",
        default=[],
        metavar="KEY",
        help="what clients must send; several are separated by commas; also LLAMA_API_KEY",
    )
    add(
        "--api-key-file",
        type=Path,
        action="append",
        default=[],
        metavar="PATH",
        help="keys, one a line; also LLAMA_ARG_API_KEY_FILE",
    )
    add("-a", "--alias", metavar="NAME", help="the model's name in replies")
    add(
        "-np",
        "--parallel",
        dest="max_sequences",
        type=flags.at_least(1),
        default=MAX_SEQUENCES,
        metavar="N",
        help="requests that run at once; default: %(default)s",
    )
    add(
        "--max-queue",
        type=flags.at_least(0),
        default=MAX_QUEUE,
        metavar="N",
        help="requests that may wait; default: %(default)s",
    )
    add(
        "--cors-origins",
        type=_origins,
        default=(),
        metavar="LIST",
        help="web origins whose pages may call the server, separated by commas, or *",
    )
    flags.add_model_flags(parser)
    flags.add_reply_flags(parser)
    flags.add_sampling_flags(parser)
    flags.add_template_flags(parser)
    return parser.parse_args()
