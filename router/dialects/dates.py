"""Recognises dates, as clients write them into a system prompt."""

import re

_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t(?:ember)?)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_WEEKDAY = r"(?:mon|tues?|wed(?:nes)?|thu(?:rs?)?|fri|sat(?:ur)?|sun)(?:day)?\b"
_DAY = r"\d{1,2}(?:st|nd|rd|th|\.)?"
DATE = re.compile(
    rf"(?<![\da-z])(?:{_WEEKDAY},? {{1,2}})?"
    rf"(?:\d{{4}}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{{4}}|\d\d?/\d\d?/\d\d"
    rf"|{_MONTH} {{1,2}}{_DAY}(?:,? \d{{4}})?|{_DAY} (?:of )?{_MONTH}(?:,? \d{{4}})?"
    rf"|{_MONTH} \d{{4}})(?!\d)(?:,? \(?{_WEEKDAY}\)?)?"
    r"|\d{4}年\d\d?月\d\d?日(?: ?星期.)?",
    re.IGNORECASE,
)

_CLUE = re.compile(r"20\d\d|day|/\d")
_REACH = 48
_MOST_CLUES = 256


def without_dates(text: str) -> str:
    """`DATE` is slow, so it is tried only around a year, a slash or "day"."""
    kept, done, searched = [], 0, 0
    for _ in range(_MOST_CLUES):
        clue = _CLUE.search(text, searched)
        if clue is None:
            break
        searched = clue.end()
        for date in DATE.finditer(text, max(done, searched - _REACH), searched + 2 * _REACH):
            if date.start() > searched + _REACH:
                break  # The end of the window may have cut it.
            kept.append(text[done : date.start()])
            done = date.end()
        searched = max(searched, done)
    return "\0".join((*kept, text[done:]))
