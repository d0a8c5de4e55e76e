"""What guessing tokens gains and costs: `python benchmarks/guesses.py BUNDLE --data DIR`.

BUNDLE is a chat model's. Data: squad/dev-v1.1.json.
"""

import json
import time
from pathlib import Path

import click

import taskzoo
from frame import sample
from taskzoo.bench.machine import describe_machine, machine_line
from taskzoo.cpu import thread_count

GUESSES = (0, 2, 4, 8)
OPEN_PROMPTS = (
    "Write a short story about a lighthouse keeper.",
    "Explain why the sky is blue.",
    "Give me some advice on learning to cook.",
    "Describe a walk through a city at night.",
)


@click.command(help=__doc__)
@click.argument("bundle")
@click.option("--data", type=click.Path(exists=True, path_type=Path), required=True)
def main(bundle, data):
    articles = json.loads((data / "squad/dev-v1.1.json").read_bytes())["data"]
    passages = [x["context"] for article in articles for x in article["paragraphs"] if 400 < len(x["context"]) < 600]
    copying = [
        f"Correct any spelling mistakes in this text, and write it out again:\n\n{x}" for x in sample(passages, 4)
    ]
    model = taskzoo.load(bundle)
    click.echo(machine_line(describe_machine(thread_count())))
    for name, prompts in (("rewriting a passage", copying), ("open writing", OPEN_PROMPTS)):
        tokens, seconds = dict.fromkeys(GUESSES, 0), dict.fromkeys(GUESSES, 0.0)
        for prompt in prompts:
            model.predict([prompt], chat=True, max_new_tokens=1)  # caches the prompt for every setting alike
            for guesses in GUESSES:
                start = time.perf_counter()
                (result,) = model.predict([prompt], chat=True, max_new_tokens=96, temperature=0, guess_tokens=guesses)
                seconds[guesses] += time.perf_counter() - start
                tokens[guesses] += result.completion_tokens
        click.echo(f"{name}: " + ", ".join(f"{tokens[x] / seconds[x]:.0f} tokens/s guessing {x}" for x in GUESSES))


if __name__ == "__main__":
    main()
