"""`taskzoo verify`."""

import click

from taskzoo.cli import common


@click.command()
@click.argument("bundle")
@common.device_flag
@common.threads_flag
@common.json_flag
def verify(bundle: str, device: str | None, threads: int | None, as_json: bool) -> None:
    """Check that a bundle is whole and gives its recorded answers on this machine.

    A bundle that is made for a GPU is checked on the GPU. A TensorRT engine is built and cached first.
    """
    from taskzoo import probes

    device = probes.device_of(bundle, device)
    measures = probes.verify(bundle, device=device, threads=threads)
    failures = [str(each) for each in measures if not each.passed]
    if as_json:
        common.show_json({"passed": not failures, "measures": measures})
    else:
        rows = [(x.name, f"{x.value:.6g}", f"{x.limit:.6g}", "passed" if x.passed else "failed") for x in measures]
        common.show_table(("Against the recorded answers", "Value", "Limit", "Result"), rows)
    if failures:
        raise probes.refusal(bundle, failures, device)
