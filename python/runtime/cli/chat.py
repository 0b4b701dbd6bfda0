"""`hybrid-runtime chat`"""

import sys
from argparse import Namespace
from contextlib import closing
from pathlib import Path

from runtime.cli import flags
from runtime.cli.common import Parser
from runtime.cli.screen import note
from runtime.cli.terminal.conversation import Conversation
from runtime.cli.terminal.speaker import Speaker
from runtime.files import read_input, read_stream
from runtime.progress import progress_bars


def main() -> None:
    args = _parse_flags()
    loader, sampling = flags.loader_from(args), flags.sampling_from(args)
    loader.work_if_later_rank()
    file = args.system_prompt_file
    conversation = Conversation(read_input(file).rstrip() if file else args.system_prompt)
    prompt = _one_shot_prompt(args)
    with progress_bars() as progress:
        responder = loader.responder(progress)
    with closing(responder.engine):
        note(f"{responder.name}: {responder.engine.backend.describe()}")
        speaker = Speaker(responder, sampling, raw=args.raw)
        if prompt is None:
            from runtime.cli.terminal.session import TerminalChat

            TerminalChat(speaker, conversation).run()
        else:
            speaker.play(speaker.start(conversation.adding("user", prompt)))


def _parse_flags() -> Namespace:
    parser = Parser(
        "hybrid-runtime chat",
        description="Chat in the terminal. With -p, -f or piped input, print one answer and exit.",
    )
    add = parser.add_mutually_exclusive_group().add_argument
    add("-p", "--prompt", metavar="TEXT", help="answer this")
    add("-f", "--file", type=Path, help="answer the text in this file")
    add = parser.add_mutually_exclusive_group().add_argument
    add("-sys", "--system-prompt", metavar="TEXT", default="", help="the system prompt")
    add("-sysf", "--system-prompt-file", type=Path, metavar="FILE", help="the same, from a file")
    add("--raw", action="store_true", help="continue the text, with no chat template")
    flags.add_model_flags(parser)
    flags.add_reply_flags(parser)
    flags.add_sampling_flags(parser)
    flags.add_template_flags(parser)
    return flags.parse(parser)


def _one_shot_prompt(args: Namespace) -> str | None:
    """None when there is a person at the terminal."""
    prompt: str | None = args.prompt
    if prompt is None:
        if args.file:
            text = read_input(args.file)
        elif sys.stdin and sys.stdin.isatty():
            return None
        else:
            text = read_stream(sys.stdin.buffer, "the input") if sys.stdin else ""
        # Editors end a file with a newline. Any other space matters only to a continuation.
        prompt = text.removesuffix("\n") if args.raw else text.rstrip()
    if not args.raw and not prompt.strip():
        raise ValueError("the prompt is empty")
    return prompt
