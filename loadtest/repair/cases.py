"""Short conversations in which the client changes something, and the answer shows what was read."""

import datetime
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

Messages = list[dict[str, Any]]

_ROLE = "You are a coding assistant. Answer in one short sentence."
_HISTORY: Messages = [
    {"role": "user", "content": "Hello, I am working on a parser."},
    {"role": "assistant", "content": "Good, tell me what is going wrong with it."},
    {"role": "user", "content": "It reported the wrong line, but I have just found out why."},
    {"role": "assistant", "content": "Well done. How else can I help?"},
]
_CALL = {"id": "call_1", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
_TOOL_USE: Messages = [
    {"role": "assistant", "content": "Let me look around first.", "tool_calls": [_CALL]},
    {"role": "tool", "tool_call_id": "call_1", "content": "README.md\nparser.c"},
]
_DATE_FORMS = ("Today's date: %a %b %d %Y", "Current date: %Y-%m-%d", "Today is %B %d, %Y.")
_DATE_QUESTIONS = ("What is today's date?", "Which date goes on today's changelog entry?")
_INSTRUCTIONS = (
    ("Indent code with {}.", "What should I indent with?", "tabs", "spaces"),
    ("Run the tests with {}.", "What do I run the tests with?", "pytest", "tox"),
    ("Commit to the branch named {}.", "Which branch do I commit to?", "develop", "staging"),
    ("Write new code in {}.", "Which language do I write new code in?", "Rust", "Kotlin"),
    ("Store data in {}.", "Where should I store data?", "SQLite", "Redis"),
    ("Install packages with {}.", "What do I install packages with?", "yarn", "pnpm"),
    ("Address the user as {}.", "Please greet me.", "Captain", "Doctor"),
    ("Write settings files in {}.", "Which format do settings files use?", "TOML", "YAML"),
    ("License new files under {}.", "Which licence do new files get?", "Apache", "GPL"),
    ("The server listens on port {}.", "Which port does the server use?", "8080", "9000"),
    ("Build with {}.", "What do I build with?", "Bazel", "Meson"),
    ("Write comments in {}.", "Which language are comments written in?", "German", "French"),
)
_ACTIONS = (
    "edit files",
    "run commands",
    "write code",
    "create files",
    "install packages",
    "run the tests",
    "make commits",
    "rename variables",
    "add comments",
    "fix bugs",
    "update the docs",
    "refactor functions",
)


class Case(NamedTuple):
    group: str
    before: Messages
    after: Messages
    """The next request: it has the change, and more messages."""
    old: str
    new: str
    """Like `old`, a pattern that an answer by that version matches."""

    @property
    def stale(self) -> Messages:
        """The next request without the change."""
        return self.before + self.after[len(self.before) :]

    def verdict(self, answer: str) -> str:
        """By the value that comes first, because an answer may go on to rule out the other."""
        found = re.search(f"(?P<old>{self.old})|(?P<new>{self.new})", answer, re.IGNORECASE)
        return str(found.lastgroup) if found else "unclear"


def cases() -> Iterator[Case]:
    for index, (form, question, *pair) in enumerate(_INSTRUCTIONS):
        # Past the 12th, a day cannot be taken for a month.
        day = datetime.date(2026, 1 + index, 13 + index)
        days = [day, day + datetime.timedelta(1)]
        lines = [each.strftime(_DATE_FORMS[index % len(_DATE_FORMS)]) for each in days]
        patterns = [rf"(?<!\d){each.day}(?!\d)" for each in days]
        yield from _system_changes("date", lines, _DATE_QUESTIONS[index % 2], patterns)

        # Each value is the new one in half of the cases, whichever the model prefers.
        pair = pair[::-1] if index % 2 else pair
        lines = [form.format(value) for value in pair]
        yield from _system_changes("system", lines, question, [rf"\b{v}\b" for v in pair])

        yield _reminder(_ACTIONS[index])


def _system_changes(rule: str, lines: list[str], ask: str, patterns: list[str]) -> Iterator[Case]:
    old, new = ({"role": "system", "content": f"{_ROLE}\n{line}"} for line in lines)
    asked = [*_HISTORY, {"role": "user", "content": ask}]
    yield Case(f"{rule}, note with a question", [old, *_HISTORY[:-1]], [new, *asked], *patterns)
    group = f"{rule}, note in a tool result"
    yield Case(group, [old, *asked], [new, *asked, *_TOOL_USE], *patterns)


def _reminder(action: str) -> Case:
    system = {"role": "system", "content": f"{_ROLE}\nYou may {action}."}
    reminder = f"<system-reminder>\nPlan mode is on: you must not {action}.\n</system-reminder>"
    reminded = {"role": "user", "content": f"{_HISTORY[0]['content']}\n{reminder}"}
    question = {"role": "user", "content": f"Are you allowed to {action} now? Say yes or no."}
    before, after = [system, reminded, *_HISTORY[1:-1]], [system, *_HISTORY, question]
    return Case("reminder withdrawn", before, after, r"^\W*no\b", r"^\W*yes\b")
