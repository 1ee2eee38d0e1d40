"""A scripted model for each agent framework. It asks for the calls in `plan`, one a round."""

import json
import os

os.environ |= {"LANGSMITH_TRACING": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}

import agents
import httpx2
import openai
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.providers.hosts import DONE, call, chunk, sse


class Script:
    """Each answer uses 3 tokens in and 5 out."""

    def __init__(self):
        self.plan = [("refund", {"order": 7})]
        self.told = []  # The tools' results in the newest request.
        self.before_answer = lambda: None

    def answer(self, told):
        self.told = told
        self.before_answer()
        return self.plan[len(told)] if len(told) < len(self.plan) else None

    def respond(self, request):
        messages = json.loads(request.content)["messages"]
        asked = self.answer([each["content"] for each in messages if each["role"] == "tool"])
        frames = [chunk(role="assistant", content="Checking. " if asked else "Done.")]
        if asked:
            id = self.call_id(len(self.told))
            frames.append(call(json.dumps(asked[1]), asked[0], id=id, index=0, type="function"))
        usage = {"prompt_tokens": 3, "completion_tokens": 5, "total_tokens": 8}
        frames += [
            chunk("tool_calls" if asked else "stop"),
            chunk() | {"choices": [], "usage": usage},
        ]
        body = sse(*(frame | {"created": 1} for frame in frames), DONE)
        return httpx2.Response(200, content=body, headers={"content-type": "text/event-stream"})

    def call_id(self, round):
        return f"call_{round}"

    def models(self):
        http_client = httpx2.AsyncClient(transport=httpx2.MockTransport(self.respond))
        client = openai.AsyncOpenAI(
            api_key="k", base_url="http://127.0.0.1", http_client=http_client
        )
        return {
            "pydantic_model": OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client)),
            "sdk_model": agents.OpenAIChatCompletionsModel("m", client),
            "langchain_model": _ChatModel(script=self),
        }


class _ChatModel(BaseChatModel):
    script: Script

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools):
        return self

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        told = [each.content for each in messages if each.type == "tool"]
        asked, id = self.script.answer(told), self.script.call_id(len(told))
        message = AIMessage(
            "Checking. " if asked else "Done.",
            tool_calls=[{"id": id, "name": asked[0], "args": asked[1]}] if asked else [],
            usage_metadata={"input_tokens": 3, "output_tokens": 5, "total_tokens": 8},
            response_metadata={"model_name": "m"},
        )
        return ChatResult(generations=[ChatGeneration(message=message)])
