"""Compares a prompt with its thread's previous one, by hashes and sizes alone."""

from router.core.outline import Outline, shared_count
from router.core.verdict import APPEND, Verdict


def compare(before: Outline, now: Outline, text: bytes = b"") -> Verdict:
    if now.same_head(before) and now.continues(before, text):
        return APPEND
    lost = min(before.size, now.size) - now.shared_size(before, text)
    if now.tools != before.tools:
        return Verdict("break", "tools", "tools", None, lost)
    if now.system != before.system:
        return Verdict("break", "system", "system", None, lost)
    if now.settings != before.settings:
        return Verdict("break", "effort", "settings", None, lost)
    at = now.offset + shared_count(now.messages, before.messages)
    return Verdict("break", "edited", at, None, lost)
