"""The approval form's fields, as they are drawn and as they are read back."""

from collections.abc import Mapping
from html import escape
from typing import Any
from urllib.parse import quote

from essessey_sync.core.jsontext import encode
from essessey_sync.dialects.html.templates import Safe
from essessey_sync.errors import BadAnswer, TurnSuperseded
from essessey_sync.message.parsed import ParsedStream

_MESSAGE, _DECISION, _REASON = "message_id", "call:", "reason:"
# A turn's readers share its fragments, so each form takes the token from the page that it is in.
_CSRF_INPUTS = "[name=csrfmiddlewaretoken], [name=csrf_token]"


def field_names(call_id: str) -> dict[str, str]:
    return {"field": _DECISION + call_id, "reason_field": _REASON + call_id}


def form_attributes(url: str, message: ParsedStream, element_id: str) -> Safe:
    """The view's reply goes after the message, where a connection in it outlives the form."""
    for name in ("stream_id", "message_id"):
        url = url.replace(f"{{{name}}}", quote(getattr(message, name), safe=""))
    attributes = {
        "hx-post": url,
        "hx-vals": encode({_MESSAGE: message.message_id}).decode(),
        "hx-include": _CSRF_INPUTS,
        "hx-sync": "this:drop",
        "hx-target": f"#{element_id}",
        "hx-swap": "afterend",
        "hx-status:4xx": "swap:none",  # htmx 4 would show an error's body.
        "hx-status:5xx": "swap:none",
    }
    return Safe(" ".join(f'{name}="{escape(value)}"' for name, value in attributes.items()))


def read_approvals(form: Mapping[str, Any], message_id: str) -> dict[str, bool | str]:
    """Return a posted approval form as `approvals` for the turn that has this `message_id`."""
    if _MESSAGE not in form:
        raise BadAnswer(f"The form has no {_MESSAGE}, so it is not an approval form.")
    if form[_MESSAGE] != message_id:  # A later message may have a call with the same id.
        raise TurnSuperseded("The form belongs to an earlier answer.")
    approvals: dict[str, bool | str] = {}
    for field in form:
        if field.startswith(_DECISION):
            id = field.removeprefix(_DECISION)
            if form[field] not in ("approve", "deny"):
                raise BadAnswer(f"The decision on {id!r:.100} is neither 'approve' nor 'deny'.")
            approvals[id] = form[field] == "approve" or form.get(_REASON + id, "").strip() or False
    if not approvals:  # With none, `proceed` would continue an answer that was stopped.
        raise BadAnswer("The form has no decision.")
    return approvals
