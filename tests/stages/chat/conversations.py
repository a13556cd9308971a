"""Shared by the tests of chat: building conversations, and reading what is learned."""

import json
from itertools import groupby

import pipeline

WEATHER = {
    "name": "weather",
    "description": "Tells the sky.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Where."}},
        "required": ["city"],
    },
}
TOOLS = [{"type": "function", "function": WEATHER}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def system(content):
    return {"role": "system", "content": content}


def call(name, arguments):
    return {
        "id": "abcdefghi",
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def result(content):
    return {"role": "tool", "tool_call_id": "abcdefghi", "name": "weather", "content": content}


def jsonl(folder, *records, **options):
    path = folder / "chats.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return pipeline.read_jsonl(path, **options)


def learned_runs(tokenizer, example):
    """The text of each run of weighted tokens."""
    pairs = zip(example["loss_weights"].tolist(), example["ids"].tolist(), strict=True)
    runs = groupby(pairs, key=lambda pair: pair[0])
    return [tokenizer.decode([token for _, token in run]) for weight, run in runs if weight]
