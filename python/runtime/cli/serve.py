"""`hybrid-runtime serve`"""

import gc
import logging
import re
import resource
import signal
import sys
from argparse import ArgumentTypeError, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from runtime.backends.pipeline.backend import PipelineBackend
from runtime.cli import flags
from runtime.cli.common import Parser, printable
from runtime.cli.keys import key_list, read_keys
from runtime.engine import Sampling
from runtime.engine.engine import MAX_QUEUE
from runtime.engine.sampling import overlay
from runtime.graph.backend import LOADING_EXPERTS, MAX_SEQUENCES, Backend, load_state
from runtime.loader import Loader
from runtime.progress import ProgressLines, progress_bars
from runtime.responder import Responder, Task
from runtime.responder.embedding import POOLINGS
from runtime.server.listener import is_loopback, listen, url_of

if TYPE_CHECKING:
    from runtime.server.runner import Runner
    from runtime.server.service import Service

_SECONDS_BETWEEN_LOOKS = 0.1
_OBJECTS_BETWEEN_COLLECTIONS = 500_000
_log = logging.getLogger("runtime.server")


def main() -> None:
    args = _parse_flags()
    loader, sampling = flags.loader_from(args, several_adapters=True), flags.sampling_from(args)
    loader.work_if_later_rank()
    keys = read_keys(args.api_key, args.api_key_file)
    tls = _tls(args)
    _allow_many_connections()
    with _logging(args.log_file, args.log_disable):
        _listen(args, loader, sampling, keys, tls)


def _listen(
    args: Namespace,
    loader: Loader,
    sampling: Sampling,
    keys: tuple[str, ...],
    tls: tuple[Path, Path] | None,
) -> None:
    listener = listen(args.host, args.port)
    url, local = url_of(listener, secure=bool(tls)), is_loopback(listener)
    if not local and not keys:
        _log.warning("warning: anyone who can reach %s can use the model; set --api-key", url)

    with ExitStack() as after_serving, ExitStack() as serving:

        @cache
        def start() -> tuple["Service", "Runner"]:
            # Imported only now, so that a bad flag or a busy port is reported at once.
            from runtime.server.api import Options
            from runtime.server.guard import Access
            from runtime.server.runner import Runner
            from runtime.server.service import Service

            service = Service(Options(args.page, args.slots, args.prefill_assistant))
            runner = Runner(service, listener, Access(keys, args.cors_origins, local), tls)
            serving.enter_context(runner)
            _log.info("Listening on %s; loading the model", url)
            return service, runner

        if not (loads_first := loader.can_load_first()):
            start()
        shown = progress_bars() if sys.stderr.isatty() else nullcontext(ProgressLines(_log))
        with shown as show, _collecting_rarely() if loads_first else nullcontext():

            def progress(label: str, done: int, total: int) -> None:
                start()[0].note_progress(label, done, total)
                show(label, done, total)

            responder = loader.responder(progress, max_queue=args.max_queue)
        after_serving.callback(responder.engine.close)
        service, runner = start()
        responder = replace(responder, defaults=overlay(responder.defaults, sampling))
        responder, applied = _named(responder, args.alias or "", args.apply_adapter)
        _check(responder)
        _log.info("%s: %s", printable(responder.name), responder.engine.backend.describe())
        for adapter in responder.inputs.adapters:
            which = f"do not name {responder.name!a}" if applied else "name it"
            _log.info("The adapter %a applies to requests that %s as their model", adapter, which)
        _drain_on_signals(runner)
        service.open(responder, applied)
        _log.info("Ready at %s", url)
        _serve(runner, responder.engine.backend)


@contextmanager
def _collecting_rarely() -> Iterator[None]:
    """Nearly all that a start makes is kept, so searching it for cycles is time lost."""
    usual = gc.get_threshold()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*usual)


def _named(responder: Responder, aliases: str, apply: bool) -> tuple[Responder, str | None]:
    """With the adapter that applies by default. As in llama-server, an alias then includes it."""
    alias, adapters = aliases.partition(",")[0].strip(), responder.inputs.adapters
    if not apply or len(adapters) != 1:
        return replace(responder, name=alias or responder.name), None
    [(name, digest)] = adapters.items()
    inputs = replace(responder.inputs, adapters={(name := alias or name): digest})
    alone = f"{name}-base" if name == responder.name else responder.name
    return replace(responder, name=alone, inputs=inputs), name


def _check(responder: Responder) -> None:
    if (name := responder.name) in responder.inputs.adapters:
        raise ValueError(f"the model and an adapter are both named {name}; choose another with -a")
    # A bad grammar or bias would otherwise fail every request.
    responder.start(Task([0], Sampling(max_tokens=0))).cancel()


def _tls(args: Namespace) -> tuple[Path, Path] | None:
    if bool(args.ssl_cert_file) != bool(args.ssl_key_file):
        raise ValueError("--ssl-cert-file and --ssl-key-file need each other")
    return (args.ssl_cert_file, args.ssl_key_file) if args.ssl_cert_file else None


@contextmanager
def _logging(file: Path | None, quiet: bool) -> Iterator[None]:
    handlers: list[logging.Handler] = [logging.StreamHandler()]
    if file:
        handlers.append(logging.FileHandler(file, encoding="utf-8"))
    _log.setLevel(logging.ERROR if quiet else logging.INFO)
    with ExitStack() as at_exit:
        for handler in handlers:
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
            logging.root.addHandler(handler)
            at_exit.callback(logging.root.removeHandler, handler)
        yield


def _allow_many_connections() -> None:
    """Each takes a descriptor, and the usual soft limit is 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _serve(runner: "Runner", backend: Backend) -> None:
    """A pipeline that has lost a rank can never answer again, so its server exits."""
    ring = backend.ring if isinstance(backend, PipelineBackend) else None
    if ring:
        ring.on_loss = runner.drain
        ring.check()
    _log_loading(runner, backend)
    runner.wait()
    if ring:
        ring.check()


def _log_loading(runner: "Runner", backend: Backend) -> None:
    """Until the experts are loaded, or the server ends."""
    lines, has_warned = ProgressLines(_log), False
    while (state := load_state(backend)).done < state.total:
        lines(LOADING_EXPERTS, state.done, state.total)
        if state.problem and not has_warned:
            has_warned = True
            _log.error("error: some experts could not be loaded: %s", state.problem)
        if runner.ends_within(_SECONDS_BETWEEN_LOOKS):
            return
    _log.info("Memory is full of experts" if state.is_partial else "The whole model is loaded")


def _drain_on_signals(runner: "Runner") -> None:
    def drain(*_: object) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.default_int_handler)
        runner.drain()
        _log.info("Finishing the requests in progress; a second signal ends them")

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
        "hybrid-runtime serve",
        description="Serve a model with OpenAI's, Anthropic's and llama-server's APIs, and a page.",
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
    add(
        "--lora-init-without-apply",
        dest="apply_adapter",
        action="store_false",
        help="a single adapter too applies only to the requests that name it",
    )
    add("--ssl-cert-file", type=Path, metavar="PEM", help="serve HTTPS with this certificate")
    add("--ssl-key-file", type=Path, metavar="PEM", help="and its private key")
    add("--embeddings", action="store_true", help="serve them too; automatic for a model of them")
    add("--pooling", choices=POOLINGS, help="of the tokens' states; default: the model's, or last")
    add("--no-webui", dest="page", action="store_false", help="serve no chat page")
    add("--no-slots", dest="slots", action="store_false", help="do not answer /slots")
    add(
        "--no-prefill-assistant",
        dest="prefill_assistant",
        action="store_false",
        help="in chat completions, take a last message of the assistant's as finished",
    )
    add("--log-file", type=Path, metavar="PATH", help="append the log to this file too")
    add("--log-disable", action="store_true", help="log only failures")
    flags.add_model_flags(parser)
    flags.add_reply_flags(parser)
    flags.add_sampling_flags(parser)
    flags.add_template_flags(parser)
    return flags.parse(parser)
