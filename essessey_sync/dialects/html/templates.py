"""The templates of a message's pieces: ours, and the application's that replace them."""

from collections.abc import Callable, Mapping
from html import escape
from typing import Any, Protocol

from essessey_sync.errors import ConfigurationError

Context = dict[str, Any]

LINK_ATTRIBUTES = 'target="_blank" rel="noopener noreferrer nofollow"'


class Renders(Protocol):
    """A template of Jinja's or of Django's."""

    def render(self, context: Context, /) -> str: ...


Template = Renders | Callable[[Context], str]


class Safe(str):
    """HTML, which neither Jinja nor Django escapes again."""

    __slots__ = ()

    def __html__(self) -> str:
        return self


class Templates:
    """Every string is escaped before a template gets it, so one that escapes nothing is safe."""

    def __init__(self, overrides: Mapping[str, Template]) -> None:
        self._functions = dict(_DEFAULTS)
        for name, template in overrides.items():
            if name not in _DEFAULTS:
                raise ConfigurationError(f"{name!r} is not a template. Use {', '.join(_DEFAULTS)}.")
            function: Any = getattr(template, "render", template)
            if not callable(function):
                raise ConfigurationError(
                    f"The template {name!r} is a {type(template).__name__}. Give a function of "
                    "the context, or what Jinja's or Django's get_template() returns."
                )
            self._functions[name] = function

    def render(self, template: str, /, **context: object) -> Safe:
        return Safe(self._functions[template](_escaped(context)))


def _escaped(value: Any) -> Any:
    if isinstance(value, str):
        return value if isinstance(value, Safe) else Safe(escape(value))
    if isinstance(value, dict):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    return list(map(_escaped, value)) if isinstance(value, list) else value


def _text(context: Context) -> str:
    return '<div class="essessey-text">{content}</div>'.format_map(context)


def _thinking(context: Context) -> str:
    html = '<details class="essessey-thinking"><summary>Thinking</summary>{content}</details>'
    return html.format_map(context)


def _tool(context: Context) -> str:
    html = (
        '<details class="essessey-tool" data-state="{state}">'
        "<summary><code>{name}</code> <span>{state}</span></summary>"
        "<pre>{arguments}</pre><pre>{result}</pre></details>"
    )
    return html.format_map(context)


def _sources(context: Context) -> str:
    link = f'<li><a href="{{url}}" {LINK_ATTRIBUTES}>{{title}}</a></li>'
    items = (
        (link if each["url"] else "<li>{title}</li>").format_map(each)
        for each in context["sources"]
    )
    return f'<ul class="essessey-sources">{"".join(items)}</ul>'


def _approval(context: Context) -> str:
    """Deny comes first, because Enter in a text field presses a form's first button."""
    if len(context["calls"]) == 1:
        choice = (
            '<button name="{field}" value="deny">Deny</button> '
            '<button name="{field}" value="approve">Approve</button>'
        )
        submit = ""
    else:
        choice = (
            '<label><input type="radio" name="{field}" value="deny" required> Deny</label> '
            '<label><input type="radio" name="{field}" value="approve"> Approve</label>'
        )
        submit = "<button>Continue</button>"
    call = (
        "<fieldset><legend>Allow <code>{name}</code>?</legend><pre>{arguments}</pre>"
        '<input name="{reason_field}" dir="auto" autocomplete="off" aria-label="Reason, if you '
        f'deny it" placeholder="Reason, if you deny it"> {choice}</fieldset>'
    )
    calls = "".join(map(call.format_map, context["calls"]))
    return f'<form class="essessey-approval" {context["attributes"]}>{calls}{submit}</form>'


def _ending(context: Context) -> str:
    return '<p class="essessey-ending" data-status="{status}">{note}</p>'.format_map(context)


_DEFAULTS: dict[str, Callable[[Context], str]] = {
    "message": lambda context: context["content"],
    "text": _text,
    "thinking": _thinking,
    "tool": _tool,
    "event": lambda context: "",
    "sources": _sources,
    "approval": _approval,
    "ending": _ending,
}
