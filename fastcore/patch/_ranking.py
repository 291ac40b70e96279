"""Turns a timeline into the report's times, and ranks what is left to gain."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from fastcore.patch._stacks import LOAD_ACTION, Finding
from fastcore.patch._timeline import Activity, is_loading, part_of

Shares = list[tuple[Activity, Finding | None, float]]

_NEEDS_NO_ACTION = re.compile(r"\b(is|are) (as fast|faster|small)\b")
_ACTIONS = {  # by the words in a reason
    "not code that fastcore was compared with": "install a release that docs/upstream.md lists",
    "it is compiled": "time it without torch.compile",
    "float64": "use float32",
    "it is channels-last": "time it without channels_last",
    "hook": "remove the hooks that you do not need",
}


def needs_no_action(reason: str) -> bool:
    """Whether the stock code runs because it is as fast."""
    return bool(_NEEDS_NO_ACTION.search(reason))


def action_for(reason: str) -> str:
    return next((action for words, action in _ACTIONS.items() if words in reason), "")


def seconds_by_account(shares: Shares) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for activity, finding, value in shares:
        account = finding.account if finding else "other"
        seconds[account if account == "imports" else part_of(activity) or account] += value
    other = seconds.pop("other", 0.0)
    return _descending(seconds) | {"other": other}


def rank_what_is_left(shares: Shares) -> list[dict[str, Any]]:
    """What ran stock code or the user's own, with the most time first."""
    details: dict[tuple[str, str], dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for activity, finding, value in shares:
        if finding and finding.account == "imports":
            continue
        if type(activity) is tuple and len(activity) == 3:
            _, name, reason = activity
            if not needs_no_action(reason):
                details[f"{name}: {reason}", action_for(reason)][finding.detail if finding else ""] += value
        elif finding and finding.subject:
            action = finding.action or LOAD_ACTION * is_loading(activity)
            details[finding.subject, action][finding.detail] += value
    left = [
        {
            "what": subject,
            "seconds": sum(seconds.values()),
            "within": _descending({detail: value for detail, value in seconds.items() if detail}),
            "action": action or None,
        }
        for (subject, action), seconds in details.items()
    ]
    return sorted(left, key=lambda item: item["seconds"], reverse=True)


def _descending(seconds: dict[str, float]) -> dict[str, float]:
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))
