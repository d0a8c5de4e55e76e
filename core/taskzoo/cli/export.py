"""`taskzoo export`."""

from typing import Any

import click

from taskzoo.cli import common


def parse_share(ctx: click.Context, param: click.Parameter, value: str) -> float:
    try:
        share = float(value.removesuffix("%")) / (100 if value.endswith("%") else 1)
    except ValueError:
        share = -1
    # A bare 0.5 could be meant as a percentage or as a half.
    if not 0 <= share < 1 or (share and not value.endswith("%")):
        raise click.BadParameter("give a percentage below 100 with its sign, such as 1% or 0.5%.")
    return share


@click.command()
@click.argument("model")
@click.option("--output", "-o", required=True, metavar="BUNDLE", help="The folder to write.")
@click.option("--target", default="onnx", show_default=True, help="onnx, onnx-portable, onnx-cuda or tensorrt.")
@click.option("--precision", type=click.Choice(["auto", "fp32", "fp16", "int8"]), default="auto", show_default=True)
@common.data_flag("Your own text for the gate; with labels, its score is gated too.", required=False)
@click.option("--max-drop", default="1%", callback=parse_share, show_default=True, help="Of the main metric.")
@click.option("--max-batch", type=click.IntRange(1), help="For a GPU target: the most inputs in one run.")
@click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"]),
    help="Where the gate runs. By default, on the GPU if the target is made for one and one works.",
)
@common.columns_flag
@common.trust_flag
@common.task_flag
@common.threads_flag
@common.max_length_flag
@common.json_flag
def export(
    model: str, output: str, data: tuple[str, ...], columns: dict[str, str], as_json: bool, **settings: Any
) -> None:
    """Export a model to a bundle, if it still gives the same answers."""
    from taskzoo import exporting
    from taskzoo.bundle_card import notes
    from taskzoo.data import Data

    bundle = exporting.export(model, output, data=Data.of(data, columns) if data else None, **settings)
    manifest = bundle.manifest
    if as_json:
        common.show_json(
            {"bundle": str(bundle.path), "task": manifest.task, "precision": manifest.precision, **manifest.gate}
        )
        return
    rows = [
        (
            f"{each['precision']} {each['detail']}",
            f"{each['items_per_s']:.1f}",
            f"{each['size_bytes'] / 1e6:.0f}",
            "\n".join(map(_measure, each["measures"])),
            _result(each, by_speed=manifest.device == "cpu" and settings["precision"] == "auto"),
        )
        for each in manifest.gate["candidates"]
    ]
    against = f"Against {manifest.gate['reference']}, on {manifest.gate['samples']} inputs"
    common.show_table(("Candidate", "Inputs/s", "MB", against, "Result"), rows)
    for note in notes(manifest):
        click.echo(note)
    click.echo(f"Wrote {bundle.path} ({manifest.task}, {manifest.precision}).", err=True)


def _result(candidate: dict[str, Any], by_speed: bool) -> str:
    if candidate["published"]:
        return "published"
    return "refused" if not candidate["passed"] else "slower" if by_speed else "passed"


def _measure(measure: dict[str, Any]) -> str:
    value = "not finite" if measure["value"] is None else f"{measure['value']:.4g}"
    return f"{measure['name']}: {value} (limit {measure['limit']:.4g})"
