"""What must hold over any history. Three clients interleave, in two tenants."""

import datetime
import re
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from router.dialects import BY_PATH
from tests.repair.client import (
    CLEARED,
    FILLER,
    PATHS,
    Conversation,
    Gateway,
    grows,
    prompt,
    reminder,
    text,
)

SMALL = ["none", "date", "add line", "change line", "drop reminder", "prune", "reorder"]
MEANT = ["undo", "edit", "compact", "effort", "add tool", "cut line"]
SPACINGS = [{}, {"separators": (",", ":"), "ensure_ascii": False}, {"indent": 1}]
KEYS = [("a", 1), ("a", 2), ("b", 1)]


class Client:
    def __init__(self, tenant, thread, stamped, **style):
        self.key = {"tenant": tenant, "thread": thread}
        self.mark = f"«{tenant}{thread}»"
        self.stamped = stamped
        self.talk = Conversation(**style)
        self.talk.system += [f"{self.mark} works here.", "Now: 00:00:01", FILLER]
        self.serial = 0
        self.day = datetime.date(2026, 12, 25)
        self.got = None
        self.talk.say(self.words() + FILLER)

    def words(self):
        self.serial += 1
        letters = "".join(chr(ord("g") + int(digit)) for digit in str(self.serial))
        return f'{self.mark} says "{letters}" \\ é.'

    def edit(self, name, pick):
        """False if there was nothing to edit."""
        talk = self.talk
        users = [item for item in talk.items if item.kind == "user"]
        reminded = [item for item in users if len(item.texts) > 1]
        results = [item for item in talk.items if item.kind == "results"]
        match name:
            case "date":
                self.day += datetime.timedelta(1 + pick)
                talk.system[1] = f"Today's date: {self.day:%a %b %d %Y}"
            case "add line":
                talk.system.insert(3, self.words())
            case "change line":
                talk.system[2] = self.words()
            case "drop reminder" if reminded:
                reminded[pick % len(reminded)].texts.pop()
            case "prune" if results:
                texts = results[pick % len(results)].texts
                texts[pick % len(texts)] = CLEARED
            case "reorder":
                talk.tools.append(talk.tools.pop(0))
            case "undo" if len(users) > 1:
                del talk.items[talk.items.index(users[-1]) - 1 :]
            case "edit":
                users[pick % len(users)].texts[0] += self.words()
            case "compact":
                talk.items = Conversation().say(self.words() + FILLER).items
            case "effort":
                talk.effort = "low" if talk.effort == "high" else "high"
            case "add tool":
                talk.tools.append(f"tool{len(talk.tools)}")
            case "cut line" if len(talk.system) > 7:
                del talk.system[3]
            case _:
                return False
        return True

    def append(self, how):
        if how == "tools":
            self.talk.use_tools(self.words() + FILLER, self.words())
        elif how == "plain":
            self.talk.say(self.words())
        else:
            self.talk.say(self.words(), reminder(f"{self.mark} is in {how} mode."))
        if self.stamped:
            self.talk.system[-2] = f"Now: 00:{self.serial // 60:02}:{self.serial % 60:02}.5"


steps = st.tuples(
    st.integers(0, len(KEYS) - 1),
    st.lists(st.sampled_from(SMALL), max_size=2)
    | st.sampled_from(SMALL + MEANT).map(lambda e: [e]),
    st.integers(0, 5),
    st.sampled_from(["tools", "plain", "plan", "build"]),
)


@settings(max_examples=120)
@given(
    dialect=st.sampled_from(list(PATHS)),
    marked=st.booleans(),
    stamped=st.booleans(),
    spacing=st.sampled_from(SPACINGS),
    history=st.lists(steps, min_size=12, max_size=24),
)
def test_generated_histories(dialect, marked, stamped, spacing, history):
    gateway = Gateway(min_saving_tokens=0, max_notes=99)
    style = {"dialect": dialect, "marked": marked, "spacing": spacing}
    clients = [Client(*key, stamped, **style) for key in KEYS]
    for client in clients:
        gateway.send(client.talk, **client.key)
        client.got = gateway.got[-1]

    for who, edits, pick, how in history:
        client = clients[who]
        meant = [edit for edit in edits if client.edit(edit, pick) and edit in MEANT]
        client.append(how)
        sent = client.talk.body()
        repaired = gateway.send(client.talk, **client.key)
        got, before = gateway.got[-1], client.got
        client.got = got

        if meant:
            assert repaired is None
        elif repaired or not {"drop reminder", "prune"} & set(edits):
            # An edit of the last message alone may save less than its note costs.
            assert grows(before, got)
        everything_arrives(sent, got)
        # The same roles in the same order, so calls and results are paired as they were.
        assert [entry[:2] for entry in prompt(got)] == [entry[:2] for entry in prompt(sent)]
        assert got.count(b"cache_control") <= sent.count(b"cache_control")
        assert set(re.findall("«..»", text(got))) == {client.mark}
        if repaired:
            assert repaired.outline == BY_PATH[PATHS[dialect]].read(got)[1]
        gateway.send(client.talk, **client.key)
        assert gateway.got[-1] == got


def everything_arrives(sent, got):
    ours, theirs = prompt(sent), prompt(got)
    assert Counter(e for e in ours if e[0] == "tool") == Counter(
        e for e in theirs if e[0] == "tool"
    )
    notes = re.findall(r"<system-update>\n(.*?)</system-update>", text(got), re.DOTALL)
    for (kind, _, words), (_, _, shown) in zip(ours, theirs, strict=True):
        if kind == "system":
            known = "\n".join([shown, *notes]).splitlines()
            assert all(line in known or line.startswith("Now: ") for line in words.splitlines())
            assert [line for line in known if line.startswith("Today's")][-1] in words
        elif kind != "tool" and words != CLEARED:
            assert words in shown
    # The last word on a reminder that the client has dropped is that it no longer applies.
    for mode in ("plan", "build"):
        if f"in {mode} mode" in text(got) and f"in {mode} mode" not in text(sent):
            assert text(got).rpartition(f"in {mode} mode.")[2].startswith('" no longer applies')
