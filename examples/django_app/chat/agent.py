"""The hub: what answers a question, and what saves the answer."""

from chat import scripted
from chat.models import Exchange
from essessey_sync import ParsedStream, Publisher, Turn
from essessey_sync.django import DjangoHub
from essessey_sync.providers import to_messages, tool_loop


def find_order(number: int) -> dict[str, object]:
    return {"number": number, "item": "Blue teapot", "paid": 24}


def refund(number: int, amount: int) -> dict[str, object]:
    return {"refunded": amount}


def answer(pub: Publisher, turn: Turn) -> None:
    """It needs only the turn, so any worker can go on after an approval or a crash."""
    history = []
    for exchange in Exchange.objects.filter(user_id=turn.owner).order_by("pk"):
        history.append({"role": "user", "content": exchange.question})
        if exchange.message_id == turn.message_id:
            break
        history += to_messages(exchange.answer, "openai-chat")

    def ask(so_far: ParsedStream) -> object:
        # With a real model: llm.chat.completions.create(..., tools=..., stream=True)
        return scripted.stream(history + to_messages(so_far, "openai-chat"))

    tool_loop(pub, ask, {"find_order": find_order, "refund": refund}, needs_approval={"refund"})


def save(turn: Turn) -> None:
    """It may run twice, or late. The highest part wins, and of equal parts the first."""
    rows = Exchange.objects.filter(message_id=turn.message_id, part__lt=turn.part)
    rows.update(saved_answer=turn.snapshot().to_dict(), part=turn.part)


hub = DjangoHub(producer=answer, on_end=save)
