"""`Html` with no browser: what gets through, what it costs, and the application's templates."""

import random
import re
import threading
from html.parser import HTMLParser

import django.template
import jinja2
import pytest
from flask import Flask

from essessey_sync import BadAnswer, ConfigurationError, PublicError, TurnSuperseded, reassemble
from essessey_sync.dialects import Html
from essessey_sync.flask import FlaskHub, sse_response
from tests.support.dialects import translate
from tests.support.turns import Gated, published, rich_turn

HOSTILE = [
    *("<script>evil()</script>", "<img src=x onerror=evil()>", "<div hx-get=/evil>", "<!--"),
    *('" hx-get="/evil', "' hx-on:click='evil", "</div></pre>", "<hx-partial>", "&lt;b&gt;"),
    *("javascript:evil()", "JaVa\tScript:evil", "java&#115;cript:evil", "data:image/png;evil"),
    *("//example.org/evil", "/evil", "https://example.org/a", "mailto:a@example.org", "\\"),
    *("[a](", "![a](", ")", "[", "]", "<", ">", ' "title")', "[a]: ", "[a]", "{hx-get=/evil}"),
    *("```", "`", "**", "~~", "\n", "\n\n", "\r", "\0", " ", "> ", "- ", "# ", "|a|\n|-:|\n"),
]
MARKUP = {
    **dict.fromkeys(["p", "ul", "ol", "blockquote", "table", "h1", "h2", "h3"], "dir start"),
    **dict.fromkeys(["li", "em", "strong", "s", "br", "hr", "pre", "thead", "tbody", "tr"], ""),
    **dict.fromkeys(["summary", "fieldset", "legend", "code", "span", "details"], "data-state"),
    **dict.fromkeys(["td", "th"], "style"),
    "a": "href target rel",
    "div": "hx-swap-oob",
    "p": "dir data-status",
    "form": "hx-post hx-vals hx-include hx-sync hx-target hx-swap hx-status:4xx hx-status:5xx",
    "input": "name dir autocomplete aria-label placeholder",
    "button": "name value",
}
SHAPES = {
    "href": r"(?is)(https?://|mailto:).*",
    "hx-swap-oob": r"\w+:[#.][\w#,~*-]+",
    "hx-post": r"/approve/[\w%.~-]*",
    "id": r"ess-[\w-]+",
    "class": r"essessey-[a-z]+|language-\S+",
    "style": r"text-align:\w+",
}


class Inspector(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tags = set()

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        for name, value in attrs:
            assert name in ("id", "class", *MARKUP[tag].split()), (tag, name)
            assert re.fullmatch(SHAPES.get(name, "(?s).*"), value), (tag, name, value)

    def handle_comment(self, data):
        raise AssertionError(data)


def hostile_turn(rng):
    def junk():
        return "".join(rng.choices(HOSTILE, k=rng.randint(1, 6)))

    def produce(pub):
        for write in rng.choices([pub.text, pub.text, pub.thinking], k=12):
            write(rng.choice([junk(), f"[a]({junk()})", f"![{junk()}]({junk()})", f"<{junk()}>"]))
        with pub.open_block({"type": "text"}) as block:
            block.write(junk())
            citation = {"url": rng.choice(["", "https://"]) + junk(), "title": junk()}
            block.delta({"type": "citations_delta", "citation": citation})
        answered, waiting = "a" + junk(), "b" + junk()
        for id in answered, waiting:
            pub.tool_call(id, junk(), {junk(): [junk()]})
        pub.tool_result(answered, junk())
        pub.mark_calls({waiting: "approval"})
        if rng.random() < 0.3:
            pub.fail(PublicError(junk()))

    return published(produce, message_id=junk(), stream_id=junk())


def test_nothing_of_a_model_or_a_tool_becomes_markup_that_acts_or_loads():
    html, inspector = Html(approval_url="/approve/{stream_id}"), Inspector()
    for seed in range(100):
        events = hostile_turn(random.Random(seed))
        live = (event.data.decode() for event in translate(events, html))
        for fragment in (html.draw(reassemble(events)), *live):
            inspector.feed(fragment)
    assert {"a", "form", "pre", "span"} <= inspector.tags <= MARKUP.keys()


def test_a_saved_message_is_drawn_without_what_is_hidden():
    saved = reassemble(published(rich_turn)).to_dict()
    secrets, hide = ["Need the", "Paris", "temp_c"], {"thinking", "tool_input", "tool_result"}
    assert all(secret in Html().draw(saved) for secret in secrets)
    assert not any(secret in Html().draw(saved, hide=hide) for secret in [*secrets, "Thinking"])


def test_a_table_ends_at_a_row_that_has_fewer_characters_than_it_has_columns():
    drawn = Html().markdown.render("|a" * 50 + "|\n" + "|-" * 50 + "|\n" + "|b" * 40 + "\nc" * 500)
    assert drawn.count("<td>") == 50


def test_a_paragraph_runs_the_way_of_most_of_its_words():
    drawn = Html().markdown.render("Python **היא** שפה\n\nI say שלום\n\n- Python هي لغة")
    assert re.findall(r'dir="(\w+)"', drawn) == ["rtl", "auto", "rtl"]


def test_an_image_is_a_link_and_an_unsafe_link_is_text():
    text = "![A *cat*](https://example.org/c.png) [out](/logout)"
    drawn = Html().draw(reassemble(published(lambda pub: pub.text(text))))
    assert re.search(
        r'<a href="https://example.org/c.png" [^>]*>A cat</a> \[out\]\(/logout\)', drawn
    )


@pytest.mark.parametrize(
    ("start", "piece"),
    [
        ("", "a **b** "),
        ("", "- item\n"),
        ("```\n", "x = 1\n"),
        ("|a|b|\n|-|-|\n", "|1|2|\n"),
        ("", "Some words.\n\n"),
        ("", " \n"),
    ],
)
def test_bytes_and_parsing_grow_linearly_with_one_huge_block(start, piece):
    def cost(count):
        html, parsed = Html(), []
        html.markdown.core.ruler.push("count", lambda state: parsed.append(len(state.src)))
        events = published(lambda pub: [pub.text(text) for text in [start, *[piece] * count]])
        return sum(len(event.data) for event in translate(events, html)), sum(parsed)

    for small, large in zip(cost(200), cost(800), strict=True):
        assert large <= 5 * small  # Rendering all of it for each piece would make it 16 times.


@pytest.mark.parametrize("engine", ["jinja", "jinja with autoescape", "django", "function"])
def test_a_template_of_any_engine_gets_text_escaped_once(engine):
    def template(source, function):
        if engine == "django":
            compiled = django.template.Engine().from_string(source)
            return lambda context: compiled.render(django.template.Context(context, use_l10n=False))
        is_jinja = engine.startswith("jinja")
        return jinja2.Template(source, autoescape="auto" in engine) if is_jinja else function

    def produce(pub):
        pub.text("*a* & b")
        pub.tool_call("a", "find", {"q": "<b>"})

    templates = {
        "text": template("<main>{{ content }}</main>", "<main>{content}</main>".format_map),
        "tool": template("<q>{{ input.q }}</q>", "<q>{input[q]}</q>".format_map),
    }
    drawn = Html(templates=templates).draw(reassemble(published(produce)))
    assert '<main><p dir="auto"><em>a</em> &amp; b</p>\n</main><q>&lt;b&gt;</q>' in drawn


def test_a_template_never_runs_on_a_thread_that_produces_or_serves_other_turns():
    threads, gated = set(), Gated()

    def text(context):
        threads.add(threading.current_thread().name)
        return context["content"]

    def produce(pub):
        gated(pub)
        rich_turn(pub)

    app, html = Flask(__name__), Html(templates={"text": text})
    hub = FlaskHub(app)
    turn = hub.start(produce, owner=1)
    app.get("/")(lambda: sse_response(turn, dialect=html))
    response = app.test_client().get("/")
    gated.open()
    assert response.text.endswith("event: done\ndata: done\n\n")
    assert threads - {threading.current_thread().name} == {"essessey-view"}
    hub.close(0)


def test_with_no_turn_the_page_is_told_to_stop_connecting():
    app = Flask(__name__)
    app.get("/")(lambda: sse_response(None, dialect=Html()))
    assert app.test_client().get("/").text == "event: done\ndata: done\n\n"


def test_the_hubs_refusal_of_a_form_holds_no_markup():
    def refuse():
        raise BadAnswer("No call with the id '<p hx-swap-oob=true>' waits.")

    app = Flask(__name__)
    FlaskHub(app)
    app.post("/")(refuse)
    response = app.test_client().post("/")
    assert "<" not in response.text and "<p" in response.json["error"]["message"]


def test_a_form_gives_true_false_or_the_reason():
    form = {"message_id": "m", "csrf_token": "t", "call:a": "approve", "reason:a": "Unused"}
    form |= {"call:b": "deny", "reason:b": " ", "call:c": "deny", "reason:c": "Too much"}
    assert Html.read_approvals(form, "m") == {"a": True, "b": False, "c": "Too much"}


@pytest.mark.parametrize(
    ("form", "error", "cause"),
    [
        ({"call:a": "approve"}, BadAnswer, "no message_id"),
        ({"message_id": "old", "call:a": "approve"}, TurnSuperseded, "earlier answer"),
        ({"message_id": "m", "call:a": "yes"}, BadAnswer, "neither"),
        ({"message_id": "m"}, BadAnswer, "no decision"),
    ],
)
def test_a_form_that_does_not_fit_is_refused_with_the_cause(form, error, cause):
    with pytest.raises(error, match=cause):
        Html.read_approvals(form, "m")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"templates": {"tools": str}}, "'tools' is not a template"),
        ({"templates": {"tool": "tool.html"}}, "get_template"),
        ({"append_to": "#messages"}, "an element's id"),
    ],
)
def test_a_wrong_option_is_named(options, cause):
    with pytest.raises(ConfigurationError, match=cause):
        Html(**options)
