"""The loop of asking the model and running its tools."""

from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from essessey_sync.errors import ConfigurationError, TooManyRounds
from essessey_sync.message.parsed import ParsedStream
from essessey_sync.message.publisher import Publisher
from essessey_sync.providers.call_policy import NeedsApproval, Tool
from essessey_sync.providers.relaying import relay
from essessey_sync.providers.tools import run_tools

Ask = Callable[[ParsedStream], object]


def tool_loop(
    pub: Publisher,
    ask: Ask,
    tools: Mapping[str, Tool],
    *,
    needs_approval: NeedsApproval = (),
    on_client: Collection[str] = (),
    max_rounds: int = 8,
    fallbacks: Iterable[Ask] = (),
    max_parallel: int = 16,
) -> ParsedStream:
    """Repeat `ask(so_far)`, `relay` and `run_tools`, until the model is done or a call is pending.

    `ask` opens the model's stream for the message so far, and so does each of `fallbacks`. A turn
    that continues a message first runs the calls that were approved. Returns the message so far.
    """
    fallbacks = list(fallbacks)
    if not all(map(callable, [ask, *fallbacks])):
        raise TypeError("ask and each fallback take the message so far, and open a stream.")
    if max_rounds < 1:
        raise ConfigurationError(f"max_rounds must be at least 1, not {max_rounds}.")
    run = partial(
        run_tools,
        pub,
        tools=tools,
        needs_approval=needs_approval,
        on_client=on_client,
        max_parallel=max_parallel,
    )

    def opener(ask: Ask) -> Callable[[], object]:
        # `relay` calls it after it has retracted a failed round, which the model must not see.
        return lambda: ask(pub.snapshot())

    run(pub.snapshot())
    for _ in range(max_rounds):
        if pub.has_pending or not run(relay(pub, opener(ask), fallbacks=map(opener, fallbacks))):
            return pub.snapshot()
    raise TooManyRounds(f"The model was still calling tools after {max_rounds} rounds.")
