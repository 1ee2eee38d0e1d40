import pytest
from google.genai.types import FinishReason

from essessey_sync.providers.finish_reasons import stop_reason_for


@pytest.mark.parametrize(
    ("reason", "stop_reason"),
    [
        ("function_call_filter: MALFORMED_FUNCTION_CALL", "error"),
        ("content_filter: OTHER", "refusal"),
        ("content_filter: PROHIBITED_CONTENT", "refusal"),
        ("ERROR_TOXIC", "refusal"),
        ("engine_overloaded", "error"),
        ("malformed_tool_use", "error"),
        ("Timeout", "error"),
        ("output_moderation", "refusal"),
        ("max_completion_tokens", "max_tokens"),
        ("eos_token", "end_turn"),
        ("something new", "end_turn"),
        (None, "end_turn"),
    ],
)
def test_a_compound_or_unfamiliar_reason_is_judged_by_its_words(reason, stop_reason):
    assert stop_reason_for(reason) == stop_reason


def test_of_geminis_reasons_only_stop_is_a_normal_end_through_a_gateway():
    normal = {reason.name for reason in FinishReason if stop_reason_for(reason.name) == "end_turn"}
    assert normal == {"STOP", "FINISH_REASON_UNSPECIFIED"}
