"""The tools that Anthropic defines and the client runs. A request sends no schema for them."""

from collections.abc import Callable

from runtime.server.apis.functions import field, function, list_of, one_of
from runtime.text.messages import Json

_PATH = field("string", "The absolute path of a file or a directory.")
_EDITS = {
    "view_range": list_of("integer", "For view: the first and last line, from 1; -1 is the end."),
    "file_text": field("string", "For create: the whole content."),
    "old_str": field("string", "For str_replace: text that occurs exactly once in the file."),
    "new_str": field("string", "For str_replace: the text that takes its place."),
    "insert_line": field("integer", "For insert: the line after which to insert; 0 is the start."),
    "insert_text": field("string", "For insert: the text to add."),
}
_EDIT_COMMANDS = ["view", "create", "str_replace", "insert"]
_FIRST_ACTIONS = (
    "key type mouse_move left_click left_click_drag right_click middle_click double_click "
    "screenshot cursor_position"
)
_LATER_ACTIONS = "triple_click left_mouse_down left_mouse_up scroll hold_key wait"


def _bash(tool: Json, version: str) -> Json:
    return function(
        "bash",
        "Runs a command in a bash shell, whose directory and variables last between calls.",
        [],
        command=field("string", "The command. Needed unless restart is true."),
        restart=field("boolean", "True to start a new shell instead."),
    )


def _text_editor(tool: Json, version: str) -> Json:
    fields, undoes = dict(_EDITS), version < "20250429"
    if version < "20250728":
        del fields["insert_text"]
        fields["new_str"] = field("string", "For str_replace: the new text. For insert: the text.")
    return function(
        "str_replace_editor" if undoes else "str_replace_based_edit_tool",
        "Views a file with its line numbers, lists a directory, and creates or edits a file.",
        ["command", "path"],
        command=one_of(_EDIT_COMMANDS + ["undo_edit"] * undoes, "What to do."),
        path=_PATH,
        **fields,
    )


def _memory(tool: Json, version: str) -> Json:
    return function(
        "memory",
        "Keeps notes across conversations, as files under /memories. View that directory before "
        "you start a task, and record your progress there.",
        ["command"],
        command=one_of([*_EDIT_COMMANDS, "delete", "rename"], "What to do."),
        path=field("string", "For all but rename: a path that starts with /memories."),
        **_EDITS,
        old_path=field("string", "For rename: the present path."),
        new_path=field("string", "For rename: the path to move it to."),
    )


def _computer(tool: Json, version: str) -> Json:
    actions = _FIRST_ACTIONS.split()
    fields = {
        "coordinate": list_of("integer", "The pixel [x, y] to act at, or to drag to."),
        "text": field("string", "What to type, or a key or a combination such as ctrl+s."),
    }
    if version >= "20250124":
        actions += _LATER_ACTIONS.split()
        fields |= {
            "start_coordinate": list_of("integer", "For left_click_drag: where it starts."),
            "scroll_direction": one_of(["up", "down", "left", "right"], "For scroll."),
            "scroll_amount": field("integer", "For scroll: clicks of the wheel."),
            "duration": field("number", "For hold_key and wait: seconds."),
        }
    if tool.get("enable_zoom"):
        actions.append("zoom")
        fields["region"] = list_of("integer", "For zoom: the corners, [x1, y1, x2, y2].")
    size = f"{tool.get('display_width_px')} by {tool.get('display_height_px')} pixels"
    about = f"Works the mouse and the keyboard of a screen of {size}."
    return function("computer", about, ["action"], action=one_of(actions, "What to do."), **fields)


def _wait(tool: Json, version: str) -> Json:
    limit = f", up to {most}" if (most := tool.get("max_wait_seconds")) else ""
    return function(
        "wait",
        "Waits for a call that is still running. Use it when there is nothing else to do.",
        [],
        timeout_seconds=field("integer", f"How long to wait{limit}."),
    )


# By a tool's type without its date. Each takes the request's entry and that date.
CLIENT_TOOLS: dict[str, Callable[[Json, str], Json]] = {
    "bash": _bash,
    "text_editor": _text_editor,
    "memory": _memory,
    "computer": _computer,
    "wait": _wait,
}
