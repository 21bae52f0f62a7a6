"""The messages by which a worker is asked for an excerpt, and the file in which it keeps its draft."""

import os
from pathlib import Path

import onnx

from gradcheck.backends.excerpt import EngineCall, Excerpt, ResultTensor
from gradcheck.backends.isolation import protocol
from gradcheck.backends.isolation.protocol import Message


def request_for(call: EngineCall, draft: Path) -> Message:
    request: Message = {"kind": "excerpt", "attached": [], "draft": str(draft)}
    protocol.attach_model(request, call.model)
    request["call"] = [call.kind, list(call.wrt), list(call.wanted), call.is_about_dtypes, call.is_fatal]
    return protocol.with_parts(request, inputs=call.inputs, seeds=call.seeds)


def call_in(request: Message) -> EngineCall:
    kind, wrt, wanted, *flags = request["call"]
    inputs, seeds = (protocol.values_in(request, key) for key in ("inputs", "seeds"))
    tensors = [ResultTensor(role, name, tuple(item)) for role, name, item in wanted]
    return EngineCall(kind, protocol.attached_model(request), inputs, seeds, wrt, tensors, *flags)


def answer_with(excerpt: Excerpt) -> Message:
    answer: Message = {"attached": [], "source": excerpt.source, "results": list(excerpt.results)}
    if excerpt.model is not None:
        protocol.attach_model(answer, excerpt.model)
        answer["model_text"] = excerpt.model_text
    return protocol.with_parts(answer, inputs=excerpt.inputs)


def excerpt_in(answer: Message) -> Excerpt:
    model: onnx.ModelProto | None = protocol.attached_model(answer) if "model" in answer else None
    inputs = protocol.values_in(answer, "inputs")
    return Excerpt(answer["source"], model, inputs, answer["results"], answer.get("model_text", ""))


def write_draft(path: str, excerpt: Excerpt) -> None:
    with open(f"{path}.part", "wb") as file:
        protocol.send(answer_with(excerpt), file.write)
    os.replace(file.name, path)


def read_draft(path: Path) -> Excerpt:
    with path.open("rb") as file:
        answer = protocol.message_of(file.readline())
        protocol.read_attached(answer, file)
    return excerpt_in(answer)
