"""`taskzoo shrink`."""

from typing import TYPE_CHECKING, Any

import click

from taskzoo.cli import common
from taskzoo.cli.export import parse_share

if TYPE_CHECKING:
    from taskzoo.shrinking import Shrunk


@click.command()
@click.argument("model")
@click.option("--output", "-o", required=True, metavar="DIR", help="The checkpoint folder to write.")
@click.option("--speedup", type=float, help="How many times as fast it is to be on this machine.  [default: 2]")
@common.data_flag("Text like that which the model will see. It needs no labels.", required=True)
@click.option("--eval-data", multiple=True, metavar="FILE", help="Held-out data. With labels, its score decides.")
@click.option("--other-data", multiple=True, metavar="FILE", help="Data of another domain, for the report.")
@click.option("--minutes", type=float, default=30, show_default=True, help="The most time to work for.")
@click.option("--max-drop", default="1%", callback=parse_share, show_default=True, help="Of the main metric.")
@click.option("--floor", type=float, help="Without labels: the worst agreement that passes. Each task has a default.")
@click.option("--layers", type=int, help="Keep so many layers, in place of --speedup.")
@click.option("--width", type=int, help="Keep so many feed-forward units in each, in place of --speedup.")
@click.option("--seed", type=int, default=0, show_default=True)
@click.option("--resume", is_flag=True, help="Go on with a run that was stopped or that failed.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier run.")
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="By default, a GPU if there is one.")
@common.columns_flag
@common.task_flag
@common.threads_flag
@common.max_length_flag
@common.trust_flag
@common.json_flag
def shrink(model: str, output: str, columns: dict[str, str], as_json: bool, **settings: Any) -> None:
    """Make an encoder smaller and faster, if it keeps its quality."""
    from taskzoo import shrinking
    from taskzoo.data import Data

    for name in ("data", "eval_data", "other_data"):
        settings[name] = Data.of(settings[name], columns) if settings[name] else None
    try:
        result = shrinking.shrink(model, output, **settings)
    except shrinking.ShrinkError as error:
        _show(error.result, as_json)
        raise
    _show(result, as_json)
    click.echo(f"{result.report['verdict']} Wrote {result.path}; `taskzoo export` makes a bundle of it.", err=True)


def _show(result: "Shrunk", as_json: bool) -> None:
    from taskzoo_export.shrink import report

    if as_json:
        common.show_json({"checkpoint": str(result.path), **result.report})
        return
    common.show_table(report.HEADER, report.rows(result.report))
    common.show_table(report.CURVE_HEADER, report.curve_rows(result.report))
    click.echo("\n".join(report.cautions(result.report)))
