"""Serve a chat model through OpenAI's API, with streaming and continuous batching.

python examples/chat.py [--model NAME_OR_FOLDER] [--replicas N]
runtime serve examples/chat.py:ChatModel --route /v1
"""

import argparse
import asyncio
import json
import time
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import actors
import runtime

try:
    import huggingface_hub
    import jinja2.sandbox
    import numpy as np
    import tokenizers
    from fastapi import BackgroundTasks, FastAPI, HTTPException, Request
    from fastapi.exceptions import RequestValidationError
    from fastapi.responses import JSONResponse, Response, StreamingResponse
    from llama import Array, Context, Llama
    from pydantic import BaseModel, Field
except ImportError as error:
    advice = f"{error}. This example needs the generate extra: pip install '.[generate]'"
    raise (SystemExit if __name__ == "__main__" else ImportError)(advice) from None

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_BATCH = 16
MAX_CONTEXT = 2048
PROMPT_TOKENS_PER_STEP = 64
"""A long prompt is read over several steps, so that it does not hold up the other chats."""
USAGE = """Serving until Ctrl-C. To chat:

    client = openai.OpenAI(base_url="{url}/v1", api_key="unused")
    client.chat.completions.create(model={model!r}, messages=[{{"role": "user", "content": "Hello"}}])
"""


class TextPart(BaseModel):
    text: str


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart]

    def for_template(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(each.text for each in self.content)
        return {"role": self.role.replace("developer", "system"), "content": text}


class ChatRequest(BaseModel):
    model: str
    messages: list[Message] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=4)] | None = None
    stream: bool | None = None
    stream_options: dict[str, bool] | None = None
    n: Literal[1] | None = None
    tools: None = None


class Chat:
    """One completion in progress."""

    def __init__(self, request: ChatRequest, prompt: list[int], max_tokens: int) -> None:
        self.request, self.prompt, self.max_tokens = request, prompt, max_tokens
        self.context = Context()
        self.tokens = list(prompt)
        self.unsent: asyncio.Queue[int] = asyncio.Queue(max_tokens)
        self.sent = 0
        self.finish_reason = "stop"
        self._random = np.random.default_rng(None if request.seed is None else request.seed % 2**64)

    def sample(self, scores: Array) -> int:
        temperature, top_p = self.request.temperature, self.request.top_p
        if temperature == 0:
            return int(scores.argmax())
        order = np.argsort(-scores)
        weights = np.exp((scores[order] - scores.max()).astype(float) / (temperature or 1)).cumsum()
        kept = weights[weights.searchsorted(weights[-1] * (1 if top_p is None else top_p))]
        return int(order[weights.searchsorted(self._random.random() * kept)])

    def usage(self) -> dict[str, int]:
        read, written = len(self.prompt), self.sent
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def fetch(model: str) -> Path:
    """Return the folder of a model that is on disk or on Hugging Face."""
    if Path(model).is_dir():
        return Path(model)
    wanted = ["*config.json", "tokenizer.json", "chat_template.jinja", "model*.safetensors"]
    return Path(huggingface_hub.snapshot_download(model, allow_patterns=wanted))


class ChatModel(actors.Actor, loop="asyncio", concurrency=MAX_BATCH):
    @actors.blocking
    def __init__(self, model: str = MODEL) -> None:
        folder = fetch(model)
        self._name, self._llama = model, Llama(folder)
        self._tokenizer = tokenizers.Tokenizer.from_file(folder / "tokenizer.json").compile()
        settings = json.loads((folder / "tokenizer_config.json").read_bytes())
        source = settings.get("chat_template") or (folder / "chat_template.jinja").read_text("utf-8")
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self._template = jinja.from_string(source, settings)
        self._end_tokens = set(np.ravel(self._llama.config["eos_token_id"]).tolist())
        self._running: list[Chat] = []
        self._arrived = asyncio.Event()
        self._counts = {"steps": 0, "tokens": 0}

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        async with actors.open_background() as tasks:
            tasks.start_soon(self._keep_stepping)
            yield

    async def progress(self) -> dict[str, int]:
        """Count this replica's steps and tokens. The more tokens a step makes, the better it is batching."""
        return self._counts | {"running": len(self._running)}

    async def _keep_stepping(self) -> None:
        """Continuous batching: each step advances whichever chats are running when it starts."""
        while True:
            while not self._running:
                self._arrived.clear()
                await self._arrived.wait()
            new_tokens = await asyncio.to_thread(self._step, self._running[:MAX_BATCH])
            self._counts["steps"] += 1
            self._counts["tokens"] += len(new_tokens)
            for chat, token in new_tokens.items():
                chat.tokens.append(token)
                chat.unsent.put_nowait(token)
                if token in self._end_tokens or len(chat.tokens) == len(chat.prompt) + chat.max_tokens:
                    self._stop(chat)
            await asyncio.sleep(0)  # This lets a chat that has had enough leave before the next step.

    def _step(self, chats: list[Chat]) -> dict[Chat, int]:
        unread = {chat.context: chat.tokens[chat.context.length :][:PROMPT_TOKENS_PER_STEP] for chat in chats}
        scored = zip(chats, self._llama.step(unread), strict=True)
        return {
            chat: chat.sample(scores) for chat, scores in scored if chat.context.length == len(chat.tokens)
        }

    def _stop(self, chat: Chat) -> None:
        with suppress(ValueError):
            self._running.remove(chat)

    async def _generate(self, chat: Chat) -> AsyncGenerator[str, None]:
        """Join the batch, and yield the text as it comes. Closing this generator leaves the batch."""
        stop = chat.request.stop or []
        stops = [stop] if isinstance(stop, str) else list(filter(None, stop))
        decoder, text = self._tokenizer.decode_stream(), ""
        self._running.append(chat)
        self._arrived.set()
        try:
            while chat.sent < chat.max_tokens:
                token = await chat.unsent.get()
                chat.sent += 1
                if token in self._end_tokens:
                    break
                text += decoder.step([token]) or ""  # A token can be only part of a character.
                if found := [text.index(each) for each in stops if each in text]:
                    text = text[: min(found)]
                    break
                # Hold back what may be the start of a stop string.
                ready = max(0, len(text) + 1 - max(map(len, stops), default=1))
                yield text[:ready]
                text = text[ready:]
            else:
                chat.finish_reason = "length"
        finally:
            self._stop(chat)
        yield text

    def _prepare(self, request: ChatRequest) -> Chat:
        if request.model != self._name:
            raise HTTPException(404, f"the model here is {self._name!r}, not {request.model!r}")
        messages = [each.for_template() for each in request.messages]
        try:
            text = self._template.render(messages=messages, add_generation_prompt=True)
            prompt = self._tokenizer.encode(text.encode().decode(), add_special_tokens=False).ids
        except (jinja2.TemplateError, UnicodeError) as error:
            raise HTTPException(400, f"the model cannot take these messages: {error}") from None
        limit = min(MAX_CONTEXT, self._llama.config["max_position_embeddings"])
        if len(prompt) >= limit:
            raise HTTPException(400, f"the messages have {len(prompt)} tokens, and the limit is {limit - 1}")
        wanted = request.max_completion_tokens or request.max_tokens or limit
        return Chat(request, prompt, min(wanted, limit - len(prompt)))

    async def _complete(self, body: ChatRequest, request: Request) -> Response:
        chat = await asyncio.to_thread(self._prepare, body)
        head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": self._name}
        if body.stream:
            # After a disconnect, FastAPI may leave the generator open until the next garbage collection.
            events, afterwards = self._events(chat, head), BackgroundTasks()
            afterwards.add_task(close, events)
            return StreamingResponse(events, media_type="text/event-stream", background=afterwards)
        content = ""
        async with aclosing(self._generate(chat)) as pieces:
            async for piece in pieces:
                content += piece
                if await request.is_disconnected():
                    break
        message = {"role": "assistant", "content": content}
        choice = {"index": 0, "message": message, "finish_reason": chat.finish_reason}
        return JSONResponse(head | {"object": "chat.completion", "choices": [choice], "usage": chat.usage()})

    async def _events(self, chat: Chat, head: dict[str, Any]) -> AsyncGenerator[str, None]:
        def event(**fields: Any) -> str:
            return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | fields)}\n\n"

        def delta(finish_reason: str | None = None, **fields: str) -> str:
            return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish_reason}])

        yield delta(role="assistant", content="")
        async with aclosing(self._generate(chat)) as pieces:
            async for piece in pieces:
                if piece:
                    yield delta(content=piece)
        yield delta(chat.finish_reason)
        if (chat.request.stream_options or {}).get("include_usage"):
            yield event(choices=[], usage=chat.usage())
        yield "data: [DONE]\n\n"

    @runtime.asgi
    def app(self) -> FastAPI:
        app = FastAPI(exception_handlers={HTTPException: refuse, RequestValidationError: refuse})
        app.post("/chat/completions")(self._complete)
        model = {"id": self._name, "object": "model", "created": int(time.time()), "owned_by": "local"}
        app.get("/models")(lambda: {"object": "list", "data": [model]})
        return app


async def close(events: AsyncGenerator[str, None]) -> None:
    await events.aclose()


async def refuse(request: Request, error: HTTPException | RequestValidationError) -> Response:
    """Answer in the form from which OpenAI's clients take an error's message."""
    if isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        status, message = 400, "; ".join(problems)
    return JSONResponse({"error": {"message": message, "type": "invalid_request_error"}}, status)


async def main(model: str, replicas: int) -> None:
    async with runtime.open_cluster() as cluster:
        # A rollout lets the chats that are running finish, for up to `drain_timeout`.
        await cluster.deploy(
            ChatModel, model, route="/v1", replicas=replicas, request_timeout=600, drain_timeout=600
        )
        print(USAGE.format(url=cluster.http_url, model=model), flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Serve a chat model through OpenAI's API.")
    parser.add_argument("--model", default=MODEL, help="a model's name on Hugging Face, or its folder")
    parser.add_argument("--replicas", type=int, default=1)
    options = parser.parse_args()
    try:
        fetch(options.model)  # Once and in plain sight, and not inside a starting replica.
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot get the model {options.model}: {error}") from None
    with suppress(KeyboardInterrupt):
        asyncio.run(main(options.model, options.replicas))
