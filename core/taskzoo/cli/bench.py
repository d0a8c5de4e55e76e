"""`taskzoo bench`."""

from pathlib import Path
from typing import Any

import click

from taskzoo.cli import common


@click.command()
@click.argument("bundles", nargs=-1, required=True, metavar="BUNDLE...")
@click.option("--source", metavar="MODEL", help="The checkpoint to compare with. By default, the bundle's own.")
@click.option("--alone", is_flag=True, help="Do not compare with PyTorch.")
@common.data_flag("Your own inputs; with labels, the main metric is scored too.", required=False)
@common.columns_flag
@click.option(
    "--seconds",
    type=click.FloatRange(0, 86400, min_open=True),
    default=20.0,
    show_default=True,
    help="About how long the slowest contestant works.",
)
@click.option("--chart", type=click.Path(path_type=Path), metavar="FILE.png", help="Draw the figures too.")
@common.trust_flag
@common.device_flag
@common.threads_flag
@common.json_flag
def bench(
    bundles: tuple[str, ...],
    data: tuple[str, ...],
    columns: dict[str, str],
    chart: Path | None,
    as_json: bool,
    **settings: Any,
) -> None:
    """Compare bundles with stock PyTorch: speed, memory and quality."""
    from taskzoo.bench.chart import check_chart_path, draw_report
    from taskzoo.bench.compare import compare
    from taskzoo.bench.report import caption, table
    from taskzoo.data import Data

    if settings["source"] and settings["alone"]:
        raise click.UsageError("--alone compares with nothing. Leave out either it or --source.")
    if chart:
        check_chart_path(chart)
    report = compare(bundles, data=Data.of(data, columns) if data else None, **settings)
    if as_json:
        common.show_json(report)
    else:
        common.show_table(*table(report))
        click.echo(caption(report))
    for note in report["notes"]:
        click.echo(note, err=True)
    if chart:
        draw_report(chart, report)
        click.echo(f"Wrote {chart}", err=True)
