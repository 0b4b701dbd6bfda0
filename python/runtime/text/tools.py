"""The tools on offer in one request."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from runtime.text.messages import BINDING, Json, read_tools

_NAMESPACE = re.compile(r"^(?:(?:functions?|tools?|default_api)[.:/]+)+")
# A call's number, or the word that follows a recipient in Harmony, run into the name.
_SUFFIX = re.compile(r"(?::\d+|\(\)|[.:]?(?:json|commentary|analysis)|[.,:;?])$")


class Tools:
    def __init__(self, tools: Sequence[Mapping[str, Any]] | None) -> None:
        functions = [tool["function"] for tool in read_tools(tools)]
        self.schemas: dict[str, Json] = {f["name"]: f.get("parameters", {}) for f in functions}
        self.strict = {f["name"] for f in functions if f.get("strict") is True}
        bindings = {f["name"]: f[BINDING] for f in functions if isinstance(f.get(BINDING), dict)}
        self.schemas |= bindings
        self.bound = set(bindings)
        self.strict |= self.bound

    def find(self, written: str) -> str:
        """The one tool that a model means by this name; nothing if there is none."""
        forms = [written, _NAMESPACE.sub("", written)]
        forms += [_SUFFIX.sub("", form) for form in forms]
        for spelling in (str, _folded):
            for form in map(spelling, forms):
                if len(names := [name for name in self.schemas if spelling(name) == form]) == 1:
                    return names[0]
        return ""


def _folded(name: str) -> str:
    return name.lower().replace("-", "_")
