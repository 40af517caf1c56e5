"""examples/chat.py on a real model, called with OpenAI's own client."""

import asyncio
import importlib
import re
from functools import partial

import openai
import pytest

import runtime
from tests.conftest import download
from tests.e2e.shell import EXAMPLES
from tests.manual import examples

QUESTIONS = [
    "What is the capital of France?",
    "Name three fruits.",
    "This is a long prompt, which takes more than one step to read. " * 4 + "What is 2 + 2?",
]
STORY = "Write a very long story about a dragon."


@pytest.fixture(scope="module")
def language_model(language_model):
    """The model's folder, with the file that holds its chat template."""
    download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json")
    return language_model


def ask(client, model, question, **options):
    messages = [{"role": "user", "content": question}]
    return client.chat.completions.create(model=model, messages=messages, **{"temperature": 0} | options)


def test_the_script_serves_openais_api(shell, language_model, capsys):
    job = shell.python(EXAMPLES / "chat.py", "--model", language_model)
    job.wait_for("create(")
    url = re.search('base_url="(.*?)"', job.output)[1]
    [program], [shown] = (examples("guides/language-model.md", each) for each in ("python", "text"))
    exec(program.replace("http://127.0.0.1:8000/v1", url), names := {})
    names["client"].close()
    assert capsys.readouterr().out == shown

    with openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client:
        [model] = [each.id for each in client.models.list()]
        reply = ask(client, model, QUESTIONS[0], max_tokens=20)
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == ("The capital of France is Paris.", "stop")

        *chunks, last = ask(client, model, QUESTIONS[0], stream=True, stream_options={"include_usage": True})
        assert "".join(each.choices[0].delta.content or "" for each in chunks) == choice.message.content
        assert (len(chunks), chunks[-1].choices[0].finish_reason, last.usage) == (9, "stop", reply.usage)

        cut = ask(client, model, [{"type": "text", "text": QUESTIONS[0]}], stop=["of Fr"])
        assert cut.choices[0].message.content == "The capital "
        samples = [ask(client, model, STORY, temperature=2, seed=seed, max_tokens=3) for seed in (1, 1, 2)]
        assert samples[0].choices == samples[1].choices != samples[2].choices
        assert (samples[0].choices[0].finish_reason, samples[0].usage.completion_tokens) == ("length", 3)

        with pytest.raises(openai.NotFoundError, match="the model here is"):
            ask(client, "gpt", "Hello")
        with pytest.raises(openai.BadRequestError, match="the limit is 2047"):
            ask(client, model, "word " * 3000)
        with pytest.raises(openai.BadRequestError, match="max_tokens"):
            ask(client, model, "Hello", max_tokens=0)
    job.ctrl_c()
    job.succeeds()


def test_chats_share_steps_stop_when_left_and_survive_a_rollout(
    shared_cluster, language_model, monkeypatch, no_leaks
):
    async def main():
        async with runtime.connect() as cluster:
            try:
                await check_chats(cluster, str(language_model))
            finally:
                await cluster.undeploy("ChatModel")

    monkeypatch.setenv("RUNTIME_HOME", str(shared_cluster.home.path))
    monkeypatch.syspath_prepend(EXAMPLES)
    asyncio.run(main())


async def check_chats(cluster, name):
    deploy = partial(cluster.deploy, importlib.import_module("chat").ChatModel, name, route="/v1")
    model = await deploy()

    async def answer(question, max_tokens=6):
        async with await ask(client, name, question, max_tokens=max_tokens, stream=True) as chunks:
            choices = [each.choices[0] async for each in chunks]
        assert choices[-1].finish_reason
        return "".join(each.delta.content or "" for each in choices)

    async def wait_until(condition):
        async with asyncio.timeout(30):
            while not condition(progress := await model.progress()):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        return progress

    async def leave(stream):
        before = await model.progress()
        chat = asyncio.create_task(
            answer(STORY, 1000) if stream else ask(client, name, STORY, max_tokens=1000)
        )
        at_leaving = await wait_until(lambda progress: progress["tokens"] >= before["tokens"] + 2)
        chat.cancel()
        await wait_until(lambda progress: not progress["running"])
        await answer("Hello", 1)  # This waits for any step that was under way.
        return (await model.progress())["tokens"] - 1 - at_leaving["tokens"]

    async with openai.AsyncOpenAI(base_url=f"{cluster.http_url}/v1", api_key="-", max_retries=0) as client:
        alone = [await answer(question) for question in QUESTIONS]

        # The questions join a story that is running, and end before it does.
        async with await ask(client, name, STORY, max_tokens=1000, stream=True) as story:
            await anext(story), await anext(story)
            before = await model.progress()
            assert await asyncio.gather(*map(answer, QUESTIONS)) == alone
            after = await model.progress()
            assert after["running"] == 1
            assert after["tokens"] - before["tokens"] > 2 * (after["steps"] - before["steps"])
        await wait_until(lambda progress: not progress["running"])

        assert await leave(stream=True) <= 2
        assert await leave(stream=False) <= 2

        async def keep_asking(number):
            while not rolled_out.is_set():
                assert await answer(QUESTIONS[number]) == alone[number]

        rolled_out = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            for number in 0, 1:
                tasks.create_task(keep_asking(number))
            await deploy(version="2")
            rolled_out.set()
    [deployment] = (await cluster.status()).deployments
    assert [replica.version[:2] for replica in deployment.replicas] == ["2+"]
