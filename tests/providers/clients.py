"""Real clients and frameworks. Each function takes a host's URL and returns a producer."""

from functools import partial

import agents
import anthropic
import litellm
import openai
import pydantic_ai
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from essessey_sync.providers import relay, run_tools, to_messages
from tests.providers.hosts import QUESTION
from tests.providers.loopback import anthropic_answer, chat_answer, responses_answer

agents.set_tracing_disabled(True)
litellm.telemetry = False


def weather(city: str) -> str:
    """Look it up."""
    return f"4 °C in {city}"


def looping(ask, format, tool=weather):
    def produce(pub):
        def so_far():
            return ask(QUESTION + to_messages(pub.snapshot(), format))

        while run_tools(pub, relay(pub, so_far), {"weather": tool}):
            pass

    return produce


def async_openai(url):
    return openai.AsyncOpenAI(api_key="k", base_url=url, max_retries=0)


def async_chat(url, tool=weather):
    create = partial(async_openai(url).chat.completions.create, model="m", stream=True)
    return looping(lambda messages: create(messages=messages), "openai-chat", tool)


def async_responses(url):
    stream = async_openai(url).responses.stream
    return looping(lambda input: stream(model="m", input=input), "openai-responses")


def async_anthropic(url, helper=False):
    api = anthropic.AsyncAnthropic(api_key="k", base_url=url, max_retries=0).messages
    create = api.stream if helper else partial(api.create, stream=True)
    return looping(lambda messages: create(model="m", max_tokens=9, messages=messages), "anthropic")


def with_litellm(function, model, url):
    options = {"api_base": url, "api_key": "k", "stream_options": {"include_usage": True}}
    create = partial(function, model, stream=True, max_retries=0, **options)
    schema = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
    return looping(lambda messages: create(messages, tools=[schema]), "openai-chat")


def pydantic_agent(url, model=OpenAIChatModel, tools=(weather,), **options):
    provider = OpenAIProvider(openai_client=async_openai(url))
    return pydantic_ai.Agent(model("m", provider=provider), tools=tools, **options)


def with_pydantic_ai(url, **options):
    agent = pydantic_agent(url, **options)
    return lambda pub: relay(pub, agent.run_stream_events("Hi"))


def openai_agent(url, model=agents.OpenAIResponsesModel, tools=(weather,), **options):
    tools = [agents.function_tool(each) if each is weather else each for each in tools]
    return agents.Agent("helper", model=model("m", async_openai(url)), tools=tools, **options)


def with_openai_agents(url, **options):
    agent = openai_agent(url, **options)
    return lambda pub: relay(pub, lambda: agents.Runner.run_streamed(agent, "Hi"))


ASYNC_CLIENTS = {
    "AsyncOpenAI": (async_chat, chat_answer),
    "AsyncOpenAI's Responses helper": (async_responses, responses_answer),
    "AsyncAnthropic": (async_anthropic, anthropic_answer),
    "AsyncAnthropic's helper": (partial(async_anthropic, helper=True), anthropic_answer),
    "async LiteLLM": (partial(with_litellm, litellm.acompletion, "openai/m"), chat_answer),
    "async LiteLLM to Anthropic": (
        partial(with_litellm, litellm.acompletion, "anthropic/m"),
        anthropic_answer,
    ),
    "pydantic-ai": (with_pydantic_ai, chat_answer),
    "pydantic-ai on Responses": (
        partial(with_pydantic_ai, model=OpenAIResponsesModel),
        responses_answer,
    ),
    "Agents SDK": (with_openai_agents, responses_answer),
    "Agents SDK on Chat": (
        partial(with_openai_agents, model=agents.OpenAIChatCompletionsModel),
        chat_answer,
    ),
}
CLIENTS = ASYNC_CLIENTS | {
    "LiteLLM": (partial(with_litellm, litellm.completion, "openai/m"), chat_answer),
    "LiteLLM to Anthropic": (
        partial(with_litellm, litellm.completion, "anthropic/m"),
        anthropic_answer,
    ),
}
