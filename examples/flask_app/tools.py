"""What the model may call."""

import time
from typing import Any

from essessey_sync import PublicError

# Temperature in °C, the sky, and how many seconds the look-up takes.
SAMPLES = {
    "Lisbon": (24, "sunny", 1.1),
    "Oslo": (6, "raining", 1.7),
    "Tokyo": (17, "cloudy", 0.5),
    "Paris": (14, "windy", 0.8),
    "Nairobi": (22, "clear", 1.3),
    "Lima": (19, "misty", 0.6),
}


def weather(city: str) -> dict[str, Any]:
    """Made-up weather, slow enough to show that calls run in parallel."""
    if city.title() not in SAMPLES:
        raise PublicError(f"There is sample weather only for {', '.join(SAMPLES)}.")
    temperature, sky, seconds = SAMPLES[city.title()]
    time.sleep(seconds)
    return {"temp_c": temperature, "sky": sky}


def order_umbrella(city: str) -> dict[str, Any]:
    """A made-up order. It stands for any action that a person must approve."""
    return {"deliver_to": city, "price": "€12"}


TOOLS = {"weather": weather, "order_umbrella": order_umbrella}
NEEDS_APPROVAL = {"order_umbrella"}

_A_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
DECLARATIONS: list[Any] = [
    {
        "name": "weather",
        "description": "Sample weather for one city. It is made up, so say so when you use it.",
        "parameters": _A_CITY,
    },
    {
        "name": "order_umbrella",
        "description": "Pretend to order an umbrella to a city. The page asks the user first.",
        "parameters": _A_CITY,
    },
]
