"""Compares a running server's greedy replies about drawn pictures with those of transformers.

    mag serve HuggingFaceTB/SmolVLM-256M-Instruct &
    python bench/image_replies.py http://127.0.0.1:10100

Then it shows the pauses in one reply while another request's picture is encoded and read.
"""

import argparse
import base64
import io
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

TOKENS = 24


def pictures() -> list[tuple[Image.Image, str]]:
    sizes = (600, 140), (400, 200), (320, 320), (200, 500)
    sign, shapes, bars, code = images = [Image.new("RGB", size, "white") for size in sizes]
    ImageDraw.Draw(sign).text((40, 20), "EXIT 42", "black", font_size=90)
    ImageDraw.Draw(shapes).ellipse((30, 40, 150, 160), "red")
    ImageDraw.Draw(shapes).rectangle((240, 40, 360, 160), "blue")
    for i, colour in enumerate(("green", "orange", "purple")):
        ImageDraw.Draw(bars).rectangle((40 + 90 * i, 240 - 90 * i, 100 + 90 * i, 300), colour)
    ImageDraw.Draw(code).text((10, 200), "KeyError:\n'name'", "black", font_size=36)
    questions = "What does it say?", "Which shapes are there?", "Describe it.", "Read the text."
    return list(zip(images, questions, strict=True))


def ask(client: openai.OpenAI, image: Image.Image, question: str) -> str:
    image.save(file := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    reply = client.chat.completions.create(
        model="", messages=[{"role": "user", "content": content}], temperature=0, max_tokens=TOKENS
    )
    return (reply.choices[0].message.content or "").strip()


def compare(client: openai.OpenAI, name: str) -> None:
    processor = AutoProcessor.from_pretrained(name)
    model = AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
    for image, question in pictures():
        content = [{"type": "image"}, {"type": "text", "text": question}]
        messages = [{"role": "user", "content": content}]
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt")
        length, began = inputs["input_ids"].shape[1], time.monotonic()
        tokens = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)[0, length:]
        theirs, seconds = processor.decode(tokens, skip_special_tokens=True).strip(), []
        for _ in ("cold", "cached"):
            seconds.append(time.monotonic() - began)
            began, ours = time.monotonic(), ask(client, image, question)
        print(
            f"{length} tokens; transformers {seconds[0]:.1f} s, mag {seconds[1]:.1f} s, "
            f"cached {time.monotonic() - began:.2f} s: {ours!r}",
            "equal" if ours == theirs else f"but transformers: {theirs!r}",
        )


def pauses(client: openai.OpenAI) -> None:
    stream = client.completions.create(
        model="", prompt="One,", max_tokens=8000, stream=True, extra_body={"ignore_eos": True}
    )
    times, noise = [], Image.effect_noise((600, 140), 50)
    with stream, ThreadPoolExecutor(1) as threads:
        next(iter(stream))
        other = threads.submit(ask, client, noise, "What is it?")
        for _ in itertools.takewhile(lambda _: not other.done(), stream):
            times.append(time.monotonic())
    gaps = [1000 * (b - a) for a, b in itertools.pairwise(times)]
    print(
        f"beside a picture for {times[-1] - times[0]:.1f} s: a reply's pauses are "
        f"{statistics.median(gaps):.0f} ms in the median and {max(gaps):.0f} ms at most"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    arguments = parser.parse_args()
    client = openai.OpenAI(base_url=f"{arguments.url}/v1", api_key="none")
    compare(client, arguments.model)
    pauses(client)
