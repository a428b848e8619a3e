"""Real clients, at their default settings, each through a streamed loop with one tool."""

import asyncio
import json

import anthropic
import pytest

from support.scripted import THOUGHT, WEATHER

QUESTION, ANSWER = "Is it raining in Bergen?", "It is wet in Bergen."


def weather(city: str) -> str:
    """The weather in a city."""
    return f"wet in {city}."


@pytest.fixture(autouse=True)
def environment(agent, monkeypatch):
    for name, value in {"OPENAI_BASE_URL": f"{agent.url}/v1", "ANTHROPIC_BASE_URL": agent.url}.items():
        monkeypatch.setenv(name, value)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, agent.key)
    yield
    user, assistant, result = json.loads(agent.record.read_text().splitlines()[-1])["messages"]
    assert (user["content"], assistant["reasoning_content"], result["content"]) == (QUESTION, THOUGHT, "wet in Bergen.")
    assert result["tool_call_id"] == assistant["tool_calls"][0]["id"]


def test_anthropic():
    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model="own",
        max_tokens=1000,
        tools=[anthropic.beta_tool(weather)],
        messages=[{"role": "user", "content": QUESTION}],
        stream=True,
    )
    first, second = [stream.get_final_message() for stream in runner]
    assert ([block.type for block in first.content], first.stop_reason) == (["thinking", "tool_use"], "tool_use")
    assert (second.content[0].text, second.stop_reason) == (ANSWER, "end_turn")
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens


def test_openai_chat(agent):
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": WEATHER}}]
    for _ in range(2):
        with agent.client.chat.completions.stream(model="own", messages=messages, tools=tools) as stream:
            messages.append(message := stream.get_final_completion().choices[0].message)
        for call in message.tool_calls or ():
            result = weather(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert message.content == ANSWER


def test_openai_responses(agent):
    options = {"model": "own", "tools": [{"type": "function", "name": "weather", "parameters": WEATHER}]}
    with agent.client.responses.stream(input=QUESTION, **options) as stream:
        first = stream.get_final_response()
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
    with agent.client.responses.stream(input=[result], previous_response_id=first.id, **options) as stream:
        assert stream.get_final_response().output_text == ANSWER


def test_openai_agents():
    import agents

    async def run():
        result = agents.Runner.run_streamed(
            agents.Agent(name="Forecaster", model="own", tools=[agents.function_tool(weather)]), QUESTION
        )
        kinds = {event.data.type async for event in result.stream_events() if event.type == "raw_response_event"}
        assert {"response.function_call_arguments.delta", "response.output_text.delta"} <= kinds
        return result.final_output

    agents.set_tracing_disabled(True)  # It would call OpenAI.
    assert asyncio.run(run()) == ANSWER


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_pydantic_ai(provider):
    import pydantic_ai

    async def run():
        async with pydantic_ai.Agent(f"{provider}:own", tools=[weather]).run_stream(QUESTION) as result:
            return await result.get_output()

    assert asyncio.run(run()) == ANSWER
