"""What a provider's finish reason means. Gateways pass on each other's, so there is one table."""

import re

from essessey_sync.message.wire import CUT_OFF

_BY_STOP_REASON = {
    "end_turn": "stop end_turn completed complete eos eos_token tool_use tool_calls function_call",
    "stop_sequence": "stop_sequence",
    "pause_turn": "pause_turn compaction",
    "max_tokens": """length max_tokens model_length max_output_tokens max_messages continuation
        model_context_window_exceeded error_limit""",
    "refusal": """content_filter content_filtered refusal safety recitation sensitive language spii
        guardrail_intervened escalation model_armor error_toxic pup_limited_disabled""",
    CUT_OFF: """error abort cancelled network_error insufficient_system_resource other image_other
        no_image malformed_function_call too_many_tool_calls missing_thought_signature""",
}
_STOP_REASONS = {name: ours for ours, names in _BY_STOP_REASON.items() for name in names.split()}
"""By the provider's reason, in lower case. Any other is judged by its words."""

# The first that matches wins: `function_call_filter: MALFORMED_FUNCTION_CALL` is a failure.
_WORDS = {
    CUT_OFF: re.compile(
        "error|fail|malformed|invalid|unexpected|abort|cancel|interrupt|timeout|timed.out"
        "|insufficient|overload|unavailable|rate.?limit|quota|repetition"
    ),
    "refusal": re.compile(
        "filter|refus|safety|recitation|sensitive|prohibited|block|guardrail|moderat|policy"
    ),
    "max_tokens": re.compile("length|max.*tokens|token.?limit|context.?window"),
}


def stop_reason_for(reason: str | None, unfamiliar: str = "end_turn") -> str:
    """Return one of our stop reasons, or `"error"` if the provider's says that it failed."""
    reason = (reason or "").lower()
    by_words = (ours for ours, words in _WORDS.items() if words.search(reason[:200]))
    return _STOP_REASONS.get(reason) or next(by_words, unfamiliar)


def is_normal(reason: str | None) -> bool:
    """Whether a finish reason says no more than that the answer is over."""
    return stop_reason_for(reason) == "end_turn"
