"""`taskzoo plugins`."""

import click

from taskzoo.cli import common
from taskzoo.errors import PluginError


@click.group(invoke_without_command=True)
@common.json_flag
@click.pass_context
def plugins(ctx: click.Context, as_json: bool) -> None:
    """Show the installed tasks, watchers, targets and engines."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_plugins, as_json=as_json)


@plugins.command("list")
@common.json_flag
def list_plugins(as_json: bool) -> None:
    """List them. Each task is loaded on its own, so a broken one is reported beside the others."""
    from taskzoo.host import KINDS, Host, package_of

    host = Host()
    found = []
    for kind in KINDS:
        for entry in host.entries(kind):
            summary, error = "", ""
            try:
                summary = host.plugin(entry.name).task.summary if kind == "task" else ""
            except PluginError as failure:
                error = str(failure)
            package = " ".join(package_of(entry))
            found.append({"kind": kind, "name": entry.name, "package": package, "summary": summary, "error": error})
    if as_json:
        common.show_json(found)
    else:
        rows = [
            (x["kind"], x["name"], x["package"], f"Broken: {x['error']}" if x["error"] else x["summary"]) for x in found
        ]
        common.show_table(("Kind", "Name", "Package", "About"), rows)
