"""`taskzoo tokenizer`."""

from typing import Any

import click

from taskzoo.cli import common


@click.group()
def tokenizer() -> None:
    """Make a tokenizer for a new language model."""


@tokenizer.command()
@common.data_flag("Plain text.", required=True)
@click.option("--eval-data", multiple=True, metavar="FILE", help="Text to measure on. May repeat.")
@click.option("--output", "-o", required=True, metavar="DIR", help="A new folder for the tokenizer.")
@click.option("--vocab-size", type=int, help="The most tokens.  [default: 52000]")
@click.option("--min-frequency", type=int, help="Rarer pairs are not merged.  [default: 2]")
@click.option("--special-token", "special_tokens", multiple=True, help="After <s> <pad> </s> <unk> <mask>. May repeat.")
@click.option("--compare", multiple=True, metavar="MODEL", help="Another tokenizer. May repeat.  [default: GPT-2's]")
@click.option("--holdout", type=float, help="The share to measure on, without --eval-data.  [default: 0.1]")
@click.option("--overwrite", is_flag=True, help="Replace a tokenizer that is there.")
@common.columns_flag
@common.json_flag
def train(
    data: tuple[str, ...], eval_data: tuple[str, ...], output: str, columns: dict[str, str], as_json: bool, **rest: Any
) -> None:
    """Train a byte-level BPE tokenizer, and count its tokens per word against another's."""
    from taskzoo.data import Data
    from taskzoo.fitting.tokenizer import train_tokenizer

    given = {name: value for name, value in rest.items() if value not in (None, ())}
    made = train_tokenizer(
        Data.of(data, columns), output, eval_data=Data.of(eval_data, columns) if eval_data else None, **given
    )
    if as_json:
        common.show_json({**vars(made), "path": output})
    else:
        own = made.tokens_per_word
        rows = [(name, f"{x:.3f}", f"{own / x - 1:+.1%}" if x else "") for name, x in made.others.items()]
        common.show_table(("Tokenizer", "Tokens per word", "New against it"), [(output, f"{own:.3f}", ""), *rows])
    click.echo(
        f"Wrote {output} ({made.vocab_size:,} tokens), measured on {made.words:,} words of {made.measured_on}.",
        err=True,
    )
