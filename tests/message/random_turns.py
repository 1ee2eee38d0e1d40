"""Producers that retry, retract and report progress, for the tests of every view."""

import random


def retried(pub):
    pub.event("progress", "first try", key="dose")
    pub.begin_round()
    pub.text("The dose is 5")
    pub.tool_call("a", "order", {"mg": 5})
    pub.open_tool_call("b", "log").write('{"no')
    pub.usage(output_tokens=5)
    pub.end_round("error")
    pub.begin_round()
    pub.text("The dose is 50 mg.")
    pub.tool_call("a", "order", {"mg": 50})
    pub.usage(output_tokens=7)
    pub.end_round("tool_use")
    pub.event("progress", "second try", key="dose")


def random_turn(seed):
    """Return a producer that takes the same random steps each time, and completes."""

    def produce(pub):
        rng = random.Random(seed)
        ids = list("abcd")  # Few, so that retracted ones are used again.

        def cited(word):
            with pub.open_block({"type": "text", "text": "Carried "}) as block:
                block.write(word)
                citation = {"url": f"https://example.org/{word}"}
                block.delta({"type": "citations_delta", "citation": citation})

        def call(word):
            if not pub.has_tool_call(id := rng.choice(ids)):
                if rng.random() < 0.7:
                    pub.tool_call(id, "f", {"q": word})
                else:
                    pub.open_tool_call(id, "f").write(f'{{"q": "{word}"}}')

        def result(word):
            if pub.has_tool_call(id := rng.choice(ids)) and not pub.has_tool_result(id):
                pub.tool_result(id, word)

        steps = [
            *(pub.text, pub.thinking, cited, call, call, result),
            lambda word: pub.open_block({"type": "text"}).write(word),
            lambda word: pub.event("progress", word, key=rng.choice([None, "x", "y"])),
            lambda _: pub.begin_round(),
            lambda _: pub.end_round(rng.choice(["error", "error", "tool_use"])),
            lambda _: pub.retract_round(),
        ]
        for number in range(30):
            rng.choice(steps)(f"w{number}")
        pub.finish("end_turn")

    return produce
