"""`taskzoo doctor`."""

import click

from taskzoo.cli import common


@click.command()
@click.option(
    "--device", type=click.Choice(["cpu", "cuda"]), help="Try only this one, and fail if no engine works on it."
)
@common.json_flag
def doctor(device: str | None, as_json: bool) -> None:
    """Say which engines, versions and devices work here, and what to install."""
    from taskzoo.bench.machine import machine_line
    from taskzoo.diagnosis import diagnose
    from taskzoo.engine import DEVICES, DeviceError

    report = diagnose([device] if device else DEVICES)
    if as_json:
        common.show_json(report)
    else:
        click.echo(f"Python {report['python']} on {machine_line(report['machine'])}")
        click.echo(", ".join(f"{name} {version}" for name, version in report["packages"].items()))
        words = {True: "yes", False: "no", None: "not tried"}
        rows = [(x["engine"], x["device"], words[x["works"]], x["detail"]) for x in report["engines"]]
        common.show_table(("Engine", "Device", "Works", "With, or why not"), rows)
        for note in report["notes"]:
            click.echo(note)
    if device and not any(each["works"] for each in report["engines"]):
        raise DeviceError(f"No engine works on {device} here. The report gives each one's remedy.")
