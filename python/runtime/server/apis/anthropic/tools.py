"""Which tools a conversation in Anthropic's shape offers the model by its end."""

from typing import Any

from runtime.server.apis.anthropic.client_tools import CLIENT_TOOLS
from runtime.server.apis.unsupported import leave_out_hosted
from runtime.text.messages import Json, joined
from runtime.text.styles import bare

_TOOLSETS = ("computer_toolset", "browser_toolset")


class Toolbox:
    """A tool with `defer_loading` waits until the conversation names it."""

    def __init__(self, declared: list[Json]) -> None:
        self._known: dict[str, Json] = {}
        self._offered: dict[str, Json] = {}
        self._removed: set[str] = set()
        # Nothing could ever name a deferred tool if finding it is left to the server.
        hosted_search = any(str(tool.get("type")).startswith("tool_search_") for tool in declared)
        for index, tool in enumerate(declared):
            name = self._define(tool, f"tools[{index}]")
            if hosted_search or not tool.get("defer_loading"):
                self.load(name)

    @property
    def offered(self) -> list[Json]:
        return list(self._offered.values())

    def load(self, name: str | None) -> None:
        """A history may name a tool that has since gone."""
        if name in self._known and name not in self._removed:
            self._offered[name] = self._known[name]

    def change(self, block: Json, where: str) -> str:
        """Applies a `tool_addition` or a `tool_removal`, and returns it in words."""
        match block.get("tool"):
            case {"type": "tool_definition", "definition": dict(tool)}:
                name = self._define(tool, where)
            case {"type": "tool_reference", "name": str(given)}:
                name = given
            case {"type": str(kind)} if kind.startswith("mcp_"):
                name = None
            case _:
                raise ValueError(f"{where} has a {block['type']} that names no tool")
        if name not in self._known:
            return ""
        if block["type"] == "tool_removal":
            self._removed.add(name)
            self._offered.pop(name, None)
            return f"The tool {name} is no longer available."
        self._removed.discard(name)
        return self.announce(name)

    def announce(self, name: str) -> str:
        self.load(name)
        return f"The tool {name} is now available."

    def _define(self, tool: Json, where: str) -> str | None:
        """Its name; None for a hosted tool."""
        kind = bare(tool.get("type") or "custom")
        family, _, version = kind.rpartition("_")
        name: Any = tool.get("name")
        if kind == "custom":
            about, schema = tool.get("description"), tool.get("input_schema")
            function = {"name": name, "description": about, "parameters": schema}
        elif family in CLIENT_TOOLS:
            function = CLIENT_TOOLS[family](tool, version)
            name = name or function["name"]
        elif family in _TOOLSETS:
            raise ValueError(f"{where}: {kind:.60} is not supported; send its members as tools")
        else:
            leave_out_hosted(kind)
            return None
        if not (name and isinstance(name, str)):
            raise ValueError(f"{where} must have a name")
        if examples := tool.get("input_examples"):
            about = bare(function["description"] or "")
            function["description"] = joined(about, f"Examples of its input: {bare(examples)}")
        self._known[name] = {**function, "name": name, "strict": tool.get("strict") or None}
        return name
