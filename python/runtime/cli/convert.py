"""`python -m runtime.convert`"""

import sys
from pathlib import Path

from runtime.checkpoint import locate_model, open_checkpoint, quantized, save_gguf
from runtime.checkpoint.quantize import RECIPES
from runtime.cli.common import Parser, progress_bars
from runtime.models import build_graph


def main() -> None:
    parser = Parser(
        "python -m runtime.convert",
        description="Convert a model to a GGUF file, which llama.cpp also loads.",
    )
    parser.add_argument(
        "source", metavar="SOURCE", help="a safetensors folder, a Hugging Face id or a GGUF"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.gguf")
    parser.add_argument(
        "--type", type=str.lower, choices=RECIPES, default="q8_0", help="default: %(default)s"
    )
    parser.add_argument("--offline", action="store_true", help="never use the network")
    args = parser.parse_args()

    with progress_bars() as progress:
        source = open_checkpoint(locate_model(args.source, offline=args.offline, progress=progress))
        build_graph(source)  # refuses a model that would not load, before any work
        save_gguf(quantized(source, args.type), args.output, progress)
    print(f"wrote {args.output} ({args.output.stat().st_size / 1e6:,.0f} MB)", file=sys.stderr)
