"""What `Html` costs when one block grows huge, with a batch for each token."""

import time

from benchmarks.measure import report
from essessey_sync.dialects import Html
from tests.support.dialects import translate
from tests.support.turns import published

SHAPES = {
    "paragraphs": ("", ["Some ", "**bold** ", *["word "] * 37, "end.\n\n"]),
    "one paragraph": ("", ["Some ", "**bold** ", *["word "] * 8]),
    "one list": ("", ["- An ", "`item` ", *["word "] * 7, "end\n"]),
    "one code block": ("```\n", ["x = ", *["f(y) "] * 8, "z\n"]),
}


def cost(start: str, tokens: list[str], count: int) -> tuple[float, float]:
    text = [start, *tokens * (count // len(tokens))]
    events, html = published(lambda pub: list(map(pub.text, text))), Html()
    began = time.process_time()
    sent = sum(len(event.data) for event in translate(events, html))
    return (time.process_time() - began) / count * 1e6, sent / count


def main() -> None:
    for count in 2_000, 20_000:
        costs = {name: cost(*shape, count) for name, shape in SHAPES.items()}
        title = f"Html, an answer of {count:,} tokens"
        report(f"{title}, CPU per token", {name: each[0] for name, each in costs.items()})
        report(f"{title}, sent per token", {name: each[1] for name, each in costs.items()}, "B")


if __name__ == "__main__":
    main()
