import json

import pytest

from router.repair.diff import diff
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

PLAN = reminder("Plan mode is on. Change no file.")
TOMORROW = "Today's date: Sat Dec 26 2026"


@pytest.fixture(params=PATHS)
def talk(request):
    return Conversation(request.param).say("Read it.", PLAN).use_tools(f"A {FILLER}", f"B {FILLER}")


def after(talk, edit, rules="all", **settings):
    """Sends two turns, and then a third with the edit."""
    gateway = Gateway(rules, **settings)
    assert gateway.send(talk) is None
    assert gateway.send(talk.say("And then?")) is None
    edit(talk)
    return gateway, gateway.send(talk.say("Go on."))


def line(index, new):
    return lambda talk: talk.system.__setitem__(index, new)


def result(new):
    return lambda talk: talk.items[2].texts.__setitem__(0, new)


EDITS = {
    "date": line(1, TOMORROW),
    "system": line(2, "Indent with four spaces."),
    "reminder": lambda talk: talk.items[0].texts.pop(),
    "pruned": result(CLEARED),
    "tools": lambda talk: talk.tools.reverse(),
}


@pytest.mark.parametrize("rule", EDITS)
def test_each_rule_keeps_the_prefix_in_all_later_turns(talk, rule):
    gateway, repaired = after(talk, EDITS[rule], rule)
    assert repaired.rules == repaired.mended == (rule,)
    assert repaired.saved_bytes > 2 * len(FILLER)
    later = gateway.send(talk.use_tools("more"))
    assert (later.rules, later.mended, later.saved_bytes) == ((rule,), (), 0)
    assert all(map(grows, gateway.got, gateway.got[1:]))


@pytest.mark.parametrize("rule", EDITS)
def test_a_rule_that_is_not_chosen_does_nothing(talk, rule):
    others = ",".join({*EDITS, "stamp"} - {rule})
    assert after(talk, EDITS[rule], others)[1] is None


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("date", [TOMORROW]),
        ("system", ["no longer applies:\nIndent with tabs.", "Indent with four spaces."]),
        ("reminder", ["Plan mode is on", "no longer applies"]),
    ],
)
def test_the_note_comes_before_the_users_last_words(talk, rule, words):
    kind, _, last = prompt(after(talk, EDITS[rule])[1].body)[-1]
    assert kind == "user" and last.endswith("</system-update>\n\nGo on.")
    assert all(word in last for word in words)


def test_in_a_tool_loop_the_note_ends_the_last_result(talk):
    gateway = Gateway()
    gateway.send(talk)
    talk.system[1] = TOMORROW
    body = gateway.send(talk.use_tools("one", "two")).body
    assert [entry[:2] for entry in prompt(body)] == [entry[:2] for entry in prompt(talk.body())]
    assert prompt(body)[-1][2].startswith("two\n\n") and TOMORROW in prompt(body)[-1][2]


@pytest.mark.parametrize(
    ("said", "ending"),
    [(["Fix it.", PLAN], "last request:\nFix it."), (["Fix it. " * 30], "last request.")],
)
def test_a_note_in_a_result_repeats_the_users_request_if_it_is_short(talk, said, ending):
    gateway = Gateway()
    gateway.send(talk.say(*said).use_tools("one"))
    talk.system[1] = TOMORROW
    assert prompt(gateway.send(talk.use_tools("two")).body)[-1][2].endswith(ending)


def test_notes_can_be_kept_out_of_results(talk):
    gateway, repaired = after(talk, EDITS["date"], notes_in_results=False)
    assert repaired.rules == ("date",)
    EDITS["system"](talk)
    assert gateway.send(talk.use_tools("one")) is None


def test_a_reminder_that_moved_on_needs_no_note_until_it_goes(talk):
    gateway = Gateway()
    gateway.send(talk.say("More."))
    talk.items[0].texts.pop()
    assert b"system-update" not in gateway.send(talk.say("Still planning.", PLAN)).body
    talk.items[-1].texts.pop()
    assert gateway.send(talk.use_tools(FILLER)).body.count(b"no longer applies") == 1
    assert all(map(grows, gateway.got, gateway.got[1:]))


def test_a_reminder_inside_a_result_is_put_back(talk):
    talk.items[2].texts[0] += "\n\n" + reminder("Mind the tests.")
    assert after(talk, result(f"A {FILLER}"))[1].rules == ("reminder",)


@pytest.mark.parametrize(
    "placeholder",
    [
        "[Superseded by a newer read of this file]",
        f"A {FILLER[:50]}\n\n[... tool result middle pruned ...]\n\n{FILLER[-50:]}",
    ],
)
def test_other_clients_placeholders(talk, placeholder):
    assert after(talk, result(placeholder))[1].rules == ("pruned",)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Current date: 2026-12-31", "Current date: 2027-01-01"),
        ("It is Thursday, December 31, 2026.", "It is Friday, January 1, 2027."),
        ("Date: 31 December 2026", "Date: 1 January 2027"),
        ("<date>12/31/2026</date>", "<date>1/1/2027</date>"),
        ("Datum: 31.12.2026", "Datum: 01.01.2027"),
        ("今天是2026年12月31日", "今天是2027年1月1日"),
        ("Now: 2026-12-31T23:59:58Z", "Now: 2027-01-01T00:00:03Z"),
    ],
)
def test_date_formats(old, new):
    talk = Conversation().say(FILLER)
    talk.system[1] = old
    repaired = after(talk, line(1, new), "date")[1]
    assert prompt(repaired.body)[-1][2].count(new) == 1


@pytest.mark.parametrize(
    ("form", "first_pinned"),
    [
        ("x-anthropic-billing-header: cc_version=2.1.37.0d9; cch={0}f{0}ab;", 1),
        ("Current time: 2026-12-25T10:00:0{}.123Z", 1),
        ("Current time: 10:0{}", 1),
        ("Request: 3f2b8c1e-0d4a-4b6e-9c7d-12345678900{}", 1),
        ("Step {} of this task.", 3),
    ],
)
def test_a_stamp_keeps_its_first_value(talk, form, first_pinned):
    gateway = Gateway("stamp")
    for turn in range(6):
        talk.system[0] = form.format(turn)
        assert bool(gateway.send(talk.say("Go on."))) == (turn >= first_pinned)
    assert form.format(first_pinned - 1) in text(gateway.got[-1])
    assert b"system-update" not in gateway.got[-1]
    assert all(map(grows, gateway.got[first_pinned - 1 :], gateway.got[first_pinned:]))


def test_a_value_that_stops_changing_is_announced(talk):
    gateway = Gateway()
    for commit in ("4f2a9c01", "77b3e5d2", "77b3e5d2"):
        talk.system[0] = f"Checked out: {commit}"
        gateway.send(talk.say("Go on."))
    assert "77b3e5d2" in text(gateway.got[-1]) and grows(*gateway.got[1:])


@pytest.mark.parametrize(
    ("old", "new"),
    [("Use at most 3 tools.", "Use at most 5 tools."), ("We meet at 10:00.", "We meet at 11:30.")],
)
def test_a_number_that_a_person_changed_is_no_stamp(talk, old, new):
    gateway = Gateway()
    for talk.system[2] in (old, new):
        repaired = gateway.send(talk.say("Go on."))
    assert repaired.rules == ("system",) and new in text(repaired.body)


MEANT = {
    "undo": lambda talk: talk.items.__delitem__(slice(3, None)),
    "edited message": lambda talk: talk.items[0].texts.__setitem__(0, "Write it."),
    "edited with its reminder gone": lambda talk: setattr(talk.items[0], "texts", ["Write it."]),
    "changed reminder": lambda talk: talk.items[0].texts.__setitem__(1, reminder("Build.")),
    "edited result": result("A file."),
    "shortened result": result(f"A {FILLER[:500]}"),
    "redacted result": result("[REDACTED]"),
    "result cleared as sensitive": result("[Sensitive content cleared]"),
    "compaction": lambda talk: setattr(talk, "items", Conversation().say("Summary.").items),
    "model": lambda talk: setattr(talk, "model", "other"),
    "effort": lambda talk: setattr(talk, "effort", "high"),
    "tool added": lambda talk: talk.tools.append("run"),
    "tool removed": lambda talk: talk.tools.pop(),
    "line cut out": lambda talk: talk.system.pop(2),
    "words cut out": line(3, "Explain each step."),
    "words masked": line(2, "Indent with [redacted]."),
    "another system prompt": lambda talk: setattr(talk, "system", list("abcd")),
    "many lines": lambda talk: talk.system.extend(f"Rule {n}." for n in range(13)),
}


@pytest.mark.parametrize("edit", MEANT)
@pytest.mark.parametrize("at_midnight", [False, True])
def test_what_a_user_meant_passes_as_it_came(talk, edit, at_midnight):
    def change(talk):
        if at_midnight:
            talk.system[1] = TOMORROW
        MEANT[edit](talk)

    assert after(talk, change)[1] is None


SECRETS = [
    "The password is hunter22",
    "API_KEY=abc123def456",
    "Use sk-" + "a1B2" * 6,
    "github_pat_" + "1xY" * 9,
    "AKIA" + "Q7" * 8,
    "eyJhbGciOiJub25lIn0.eyJzdWIiOjF9.",
    "-----BEGIN PRIVATE KEY-----",
    "Authorization: Bearer " + "abcd" * 5,
    "postgres://admin:opensesame@db/main",
]


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize("place", ["system", "pruned", "reminder"])
def test_a_secret_that_was_taken_out_stays_out(talk, secret, place):
    if place == "system":
        talk.system[2] = secret
    elif place == "pruned":
        talk.items[2].texts[0] += f"\n{secret}"
    else:
        talk.items[0].texts[1] = reminder(secret)
    assert after(talk, EDITS[place])[1] is None


def test_code_that_speaks_of_tokens_is_no_secret(talk):
    talk.items[2].texts[0] += "token = next(tokens)\nmax_tokens = 1000000\npassword: str"
    assert after(talk, EDITS["pruned"])[1].rules == ("pruned",)


@pytest.mark.parametrize("examples", [0, 2])
@pytest.mark.parametrize(
    "lines", [("The user is Alice.", "The user is Bob."), ("Born 1990-01-02.", "Born 1985-06-07.")]
)
def test_strangers_with_the_same_opening_do_not_get_each_others_text(lines, examples):
    gateway, alice, bob = Gateway(), Conversation(), Conversation()
    for talk, talk.system[2] in zip((alice, bob), lines, strict=True):
        for _ in range(examples):
            talk.say("An example.")
        gateway.send(talk.say(FILLER), headers={})
    assert gateway.send(alice.say("Who am I?"), headers={}) is None


@pytest.mark.parametrize(("rule", "replies"), [("date", 0), ("system", 1)])
def test_with_no_session_id_only_todays_date_needs_no_history(rule, replies):
    gateway, talk = Gateway(), Conversation()
    for _ in range(1 + replies):
        gateway.send(talk.say(FILLER), headers={})
    EDITS[rule](talk)
    assert gateway.send(talk.say("Go on."), headers={}).rules == (rule,)


def test_a_prefilled_reply_stays_last_and_whole():
    talk = Conversation().say(FILLER)
    gateway = Gateway()
    gateway.send(talk)
    talk.system[1] = TOMORROW
    fields = talk.say("When?").fields()
    fields["messages"].append({"role": "assistant", "content": "It is"})
    entries = prompt(gateway.send(talk, json.dumps(fields).encode()).body)
    assert entries[-1] == ("assistant", "", "It is") and TOMORROW in entries[-2][2]


def test_the_diff_shows_each_change_at_its_place():
    talk = Conversation().say(FILLER)
    lines = diff(*[after(talk, EDITS["date"])[1].body, talk.body()][::-1]).splitlines()
    assert [line.split()[-1] for line in lines if line[0] == "@"] == ["messages[0]", "messages[5]"]
    assert {f"-{TOMORROW}\\n", "+Today's date: Fri Dec 25 2026\\n", f"+{TOMORROW}\\n"} < set(lines)
    assert diff(talk.body(), talk.body()) == ""
