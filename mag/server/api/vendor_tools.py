"""Tools that a vendor defines and the client runs.

The vendors' own models know these by heart, so a request gives only a type. Any other model needs
the description and the schema.
"""

from mag.chat import Tool
from mag.server.errors import Json


def _text(description: str) -> Json:
    return {"type": "string", "description": description}


def _number(description: str) -> Json:
    return {"type": "integer", "description": description}


def _texts(description: str) -> Json:
    return {"type": "array", "items": {"type": "string"}, "description": description}


def _object(*required: str, **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


def _one_of(*values: str) -> Json:
    return {"type": "string", "enum": list(values)}


def _file_commands(*more: str, inserted: str) -> Json:
    arguments = {
        "command": _one_of("view", "create", "str_replace", "insert", *more),
        "path": _text("The file or directory."),
        "view_range": {
            "type": "array",
            "items": {"type": "integer"},
            "description": "For view: the first and last line, from 1. -1 is the file's end.",
        },
        "file_text": _text("For create: all of the file's text."),
        "old_str": _text("For str_replace: text that occurs exactly once in the file."),
        "new_str": _text("For str_replace: what replaces old_str."),
        "insert_line": _number("For insert: the line after which to insert. 0 is the top."),
    }
    if inserted in arguments:
        return arguments | {inserted: _text("For str_replace and insert: the new text.")}
    return arguments | {inserted: _text("For insert: the text to insert.")}


def _editor(name: str, *more: str, inserted: str = "new_str") -> Tool:
    schema = _object("command", "path", **_file_commands(*more, inserted=inserted))
    return Tool(name, "View a file or directory, create a file, or edit one.", schema)


_BASH = Tool(
    "bash",
    "Run a command in a bash session that keeps its state between calls.",
    _object(
        command=_text("The command. Required, unless restart is true."),
        restart={"type": "boolean", "description": "Start a new session instead."},
    ),
)

ANTHROPIC_TOOLS = {
    "bash_20241022": _BASH,
    "bash_20250124": _BASH,
    "text_editor_20241022": _editor("str_replace_editor", "undo_edit"),
    "text_editor_20250124": _editor("str_replace_editor", "undo_edit"),
    "text_editor_20250429": _editor("str_replace_based_edit_tool"),
    "text_editor_20250728": _editor("str_replace_based_edit_tool", inserted="insert_text"),
    "memory_20250818": Tool(
        "memory",
        "Read and write files under /memories, which last between conversations. View that "
        "directory before starting a task.",
        _object(
            "command",
            **_file_commands("delete", "rename", inserted="insert_text"),
            old_path=_text("For rename: the present path."),
            new_path=_text("For rename: the new path."),
        ),
    ),
}

# The arguments are the `action` or `operation` of the call's item.
OPENAI_TOOLS = {
    "shell": Tool(
        "shell",
        "Run shell commands, one after another.",
        _object(
            "commands",
            commands=_texts("The command lines."),
            timeout_ms=_number("How long they may run."),
            max_output_length=_number("How many characters of output to return."),
        ),
    ),
    "local_shell": Tool(
        "local_shell",
        "Run a program.",
        _object(
            "command",
            command=_texts('The program and its arguments, as in ["bash", "-lc", "ls"].'),
            working_directory=_text("Where to run it."),
            timeout_ms=_number("How long it may run."),
        ),
    ),
    "apply_patch": Tool(
        "apply_patch",
        "Create, update or delete one file.",
        _object(
            "type",
            "path",
            "diff",
            type=_one_of("create_file", "update_file", "delete_file"),
            path=_text("The file."),
            diff=_text(
                "To create: each line of the file after a +. To update: hunks that each start "
                "with a line @@, in which a line starts with a space if it stays, - if it goes "
                "and + if it is new. To delete: empty."
            ),
        ),
    ),
}
