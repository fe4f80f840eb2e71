"""Whether text that a client took out may be a secret, which must then stay out."""

import re

_NAMES = r"passw(?:or)?d|passphrase|secret|api[_ -]?key|access[_ -]?key|private[_ -]?key|token"
_KEYS = re.compile(
    r"PRIVATE KEY-----|(?<![\w-])(?:(?:sk|pk|rk|gh[pousr]|github_pat|glpat|hf|xox[a-z])[-_]"
    r"(?=[\w-]{0,40}[\dA-Z])[\w-]{16}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{30}|eyJ[\w-]{8,200}\.eyJ)"
    r"|Bearer [\w.~+/-]{16}|://[^\s:/@]{1,64}:[^\s:/@]{3,128}@"
)
# A literal value, so that code such as `token = next(tokens)` does not count.
_ASSIGNED = re.compile(
    rf"(?:{_NAMES})[a-z_]{{0,12}}(?<!tokens)[\"']?(?: ?[:=] ?| is )"
    r"(?:[\"'][^\s\"']{6}|(?=[^\s(\[.]{0,40}\d)[^\s(\[.]{6})"
)
_NAMED = re.compile(r"passw|passphrase|secret|credential|confidential|(?:key|token|\bpin)(?![a-z])")
_OPAQUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=-]{12}|\d(?:[ -]?\d){8}|\w@\w")
_REDACTED = re.compile(
    r"redact|censor|scrub|masked|sensitive|secret|privacy|\*{3}|x{5}|█|•{3}"
    r"|[\[<(](?:removed|hidden|deleted|withheld)"
)
_LONGEST_WORD = 200


def holds_credential(text: str) -> bool:
    """For long text, such as a tool's result: only what has the form of a key or password."""
    return bool(_KEYS.search(text) or _ASSIGNED.search(text.lower()))


def names_credential(line: str) -> bool:
    return bool(_NAMED.search(line.lower()) or _KEYS.search(line))


def marks_redaction(text: str) -> bool:
    return bool(_REDACTED.search(text.lower()))


def cuts_out(old: str, new: str) -> bool:
    """For a few lines: whether `new` may be `old` with something private taken out."""
    old_words, new_words = set(old.split()), set(new.split())
    gone, come = old_words - new_words, new_words - old_words
    if not gone:
        return False
    return (
        {word.strip(".,;:") for word in come} <= {word.strip(".,;:") for word in old_words}
        or marks_redaction(" ".join(come))
        or names_credential(old)
        or any(_OPAQUE.search(word[:_LONGEST_WORD]) for word in gone)
    )
