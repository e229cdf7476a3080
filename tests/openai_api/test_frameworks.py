"""Agent frameworks, told only the URL and the model's name, on real Triton with a real model.

The test model rarely calls a tool unasked, so each round trip requires its first call.
"""

import asyncio

import agents
import instructor
import pydantic
import pydantic_ai
import pytest

ANN, OSLO = "Ann is 31 years old.", "What is the weather in Oslo?"


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture(autouse=True)
def only_our_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", server.openai_url)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    agents.set_tracing_disabled(True)


@pytest.fixture
def get_weather():
    def get_weather(city: str) -> str:
        """Get the weather in a city."""
        assert city == "Oslo"
        return "17 degrees"

    return get_weather


def test_the_agents_sdk(get_weather):
    typed = agents.Agent("typed", model="default", output_type=Person)
    settings = agents.ModelSettings(tool_choice="required", max_tokens=40)
    tools = [agents.function_tool(get_weather)]
    caller = agents.Agent("caller", model="default", tools=tools, model_settings=settings)

    async def run():
        assert (await agents.Runner.run(typed, ANN)).final_output == Person(name="Ann", age=31)
        streamed = agents.Runner.run_streamed(caller, OSLO)
        async for _ in streamed.stream_events():
            pass
        assert "17" in streamed.final_output

    asyncio.run(run())


def test_pydantic_ai(get_weather):
    def settings(context):
        return {"max_tokens": 40, "tool_choice": "auto" if context.run_step > 1 else "required"}

    typed = pydantic_ai.Agent("openai:default", output_type=Person)
    caller = pydantic_ai.Agent("openai:default", tools=[get_weather], model_settings=settings)

    async def run():
        assert (await typed.run(ANN)).output == Person(name="Ann", age=31)
        _, call, result, answer = (await caller.run(OSLO)).all_messages()
        assert call.parts[0].args_as_dict() == {"city": "Oslo"}
        assert result.parts[0].content == "17 degrees"
        assert answer.text

    asyncio.run(run())


def test_instructors_responses_mode(sdk):
    client = instructor.from_openai(sdk, mode=instructor.Mode.RESPONSES_TOOLS)
    person = client.responses.create(model="default", input=ANN, response_model=Person)
    assert (person.name, person.age) == ("Ann", 31)
