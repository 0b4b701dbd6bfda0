"""The rules for llama.cpp's flags that have no twin among ours."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import NamedTuple

from runtime.engine.sampling import SAMPLERS

ON, OFF = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
TUNING = "such tuning is automatic here, or changes no result"

_FLOAT_CACHES = ("f16", "bf16", "f32")
_LETTERS = dict(zip("edskypmxt", SAMPLERS, strict=True))
_DRAFTS = "draft(-simple|-mtp|-dspark)?|mtp"  # the kinds that take -md, and that we have
_ESCAPE = re.compile(rb"""\\([nrt'"\\]|x[0-9a-fA-F]{2})""")


class Given(NamedTuple):
    name: str  # the flag or the variable, as it was written
    value: str


@dataclass
class Line:
    """A command line in the making."""

    ours: list[tuple[str, str | None]] = field(default_factory=list)  # the last of a flag holds
    held: dict[str, Given] = field(default_factory=dict)  # by their names in `flags.toml`
    ignored: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    notes: list[str] = field(default_factory=list)

    def value(self, flag: str) -> str | None:
        return dict(self.ours).get(flag)

    def imply(self, flag: str, value: str | None = None) -> None:
        """Our own flag, if it is given too, has the last word."""
        self.ours.insert(0, (flag, value))


def combine(line: Line) -> None:
    """Raises ValueError."""
    for rule in (_device, _cache_type, _hub, _rope, _samplers, _speculation, _text):
        rule(line)
    line.ignored[TUNING] += (given.name for given in line.held.values())


def _device(line: Line) -> None:
    held = {name: given.value for name, given in line.held.items()}
    if held.get("gpu_layers") == "0":
        del line.held["gpu_layers"]
        line.imply("--device", "cpu")
    elif held.get("split_mode") == "none" and held.get("main_gpu", "0") != "0":
        line.imply("--device", f"cuda:{line.held.pop('main_gpu').value}")


def _cache_type(line: Line) -> None:
    """Keys suffer more than values, and in a latent cache are all that there is."""
    keys, values = (line.held.pop(name, None) for name in ("key_type", "value_type"))
    given = [one for one in (keys, values) if one]
    for name, kind in given:
        if kind not in _FLOAT_CACHES and not re.fullmatch(r"i?q\d_(0|1|nl|kv)", kind.lower()):
            raise ValueError(f"{name} needs a cache type such as f16 or q8_0, not {kind!r:.40}")
    if not given or line.value("--kv-type"):
        return
    ours = "q8_0" if keys and not any(kind in _FLOAT_CACHES for _, kind in given) else "f16"
    line.imply("--kv-type", ours)
    if {keys.value if keys else "f16", values.value if values else "f16"} != {ours}:
        asked = " ".join(map(" ".join, given))
        line.notes.append(f"{asked}: keys and values are both cached as {ours}")


def _hub(line: Line) -> None:
    if token := line.held.pop("hf_token", None):
        os.environ["HF_TOKEN"] = token.value
    if file := line.held.pop("hf_file", None):
        if not (repository := line.value("--hf-repo")):
            raise ValueError(f"{file.name} needs a repository, given with -hf")
        label = re.sub(r"(-\d+-of-\d+)?\.gguf$", "", PurePosixPath(file.value).name)
        line.ours.append(("--hf-repo", f"{repository.partition(':')[0]}:{label}"))


def _rope(line: Line) -> None:
    if scale := line.held.pop("rope_freq_scale", None):
        try:
            if factor := float(scale.value):  # 0 leaves it to the model
                line.imply("--rope-scale", str(1 / factor))
        except ValueError:
            raise ValueError(f"{scale.name} needs a number, not {scale.value!r:.40}") from None


def _samplers(line: Line) -> None:
    if letters := line.held.pop("sampler_letters", None):
        line.imply("--samplers", ";".join(_LETTERS.get(one, one) for one in letters.value))


def _speculation(line: Line) -> None:
    """No kind of draft changes a reply, so one that we lack only costs speed."""
    if not (given := line.held.pop("spec_type", None) or line.held.pop("mtp", None)):
        return
    kinds = re.findall(r"(?:^|,)([\w-]+)(?![\w=-])", given.value) or ["mtp"]
    if kinds == ["none"]:
        line.imply("--speculate", "off")
    elif lacking := [k for k in kinds if not re.fullmatch(f"ngram.*|suffix|{_DRAFTS}", k)]:
        line.notes.append(f"{given.name}: {lacking[0]} is not supported; other drafts stand in")
        if not any(re.fullmatch(_DRAFTS, kind) for kind in kinds):  # -md names what we cannot run
            line.ours = [pair for pair in line.ours if pair[0] != "--model-draft"]


def _text(line: Line) -> None:
    """llama.cpp reads escapes in any prompt; we do only in one that was surely written for it."""
    held = line.held
    if completion := held.pop("completion", None):
        line.imply("--raw")
    escaped = ["--reverse-prompt", "--dry-sequence-breaker"]
    if held.pop("escape", None) or completion:
        escaped.append("--prompt")
    if not held.pop("no_escape", None):
        line.ours = [(f, _unescaped(v) if v and f in escaped else v) for f, v in line.ours]
    if "webui" in held and held["webui"].value in ("none", *OFF):
        del held["webui"]
        line.imply("--no-webui")


def _unescaped(text: str) -> str:
    def character(match: re.Match[bytes]) -> bytes:
        return match[0].decode("unicode_escape").encode("latin-1")

    return os.fsdecode(_ESCAPE.sub(character, os.fsencode(text)))
