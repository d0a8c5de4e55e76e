"""`taskzoo verify`."""

import click

from taskzoo.cli import common


@click.command()
@click.argument("bundle")
@common.device_flag
@common.threads_flag
@common.json_flag
def verify(bundle: str, device: str, threads: int | None, as_json: bool) -> None:
    """Check that a bundle is whole and gives its recorded answers on this machine.

    With --device cuda, a TensorRT bundle's engine is built and cached first.
    """
    from taskzoo import probes

    measures = probes.verify(bundle, device=device, threads=threads)
    failures = [str(each) for each in measures if not each.passed]
    if as_json:
        common.show_json({"passed": not failures, "measures": measures})
    else:
        rows = [(x.name, f"{x.value:.6g}", f"{x.limit:.6g}", "passed" if x.passed else "failed") for x in measures]
        common.show_table(("Against the recorded answers", "Value", "Limit", "Result"), rows)
    if failures:
        raise probes.refusal(bundle, failures, device)
