"""`taskzoo plugins`."""

from pathlib import Path

import click

from taskzoo.cli import common
from taskzoo.errors import PluginError


@click.group(invoke_without_command=True)
@common.json_flag
@click.pass_context
def plugins(ctx: click.Context, as_json: bool) -> None:
    """List, check and create plugins."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_plugins, as_json=as_json)


@plugins.command("list")
@common.json_flag
def list_plugins(as_json: bool) -> None:
    """List the tasks, watchers, targets and engines. A broken task is reported beside the others."""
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


@plugins.command()
@click.argument("task", required=False)
@click.option("--quick", is_flag=True, help="Look for the usual mistakes only, and train nothing.")
@common.json_flag
@click.pass_context
def check(ctx: click.Context, task: str | None, quick: bool, as_json: bool) -> None:
    """Look for the usual mistakes in a task or a watcher, then run the contract suite. With no TASK, check all."""
    import logging
    import sys
    from contextlib import redirect_stdout
    from textwrap import indent

    from taskzoo.checkup import check_plugin
    from taskzoo.host import Host

    host = Host()
    chosen = [(kind, name) for kind in ("watcher", "task") for name in host.names(kind) if task in (None, name)]
    if not chosen:
        raise PluginError(
            f"No task or watcher '{task}'. Tasks: {', '.join(host.names('task'))}. Declare yours under "
            '[project.entry-points."taskzoo.tasks"] in its pyproject.toml, and run `pip install -e` on it again.'
        )
    logging.getLogger("taskzoo").setLevel(logging.ERROR)
    findings, results = [], sys.stdout
    with redirect_stdout(sys.stderr):  # a plugin may print
        for kind, name in chosen:
            if not as_json:
                click.echo(f"{kind} {name}", results)
            for each in check_plugin(kind, name, quick=quick):
                findings.append(each)
                if not as_json:
                    detail = f"\n{indent(each.detail, ' ' * 11)}" if each.detail else ""
                    word = "FAILED" if each.result == "failed" else each.result
                    click.echo(f"  {word:<8} {each.check}{detail}", results)
    if as_json:
        common.show_json(findings)
    counts = {result: sum(each.result == result for each in findings) for result in ("passed", "failed", "skipped")}
    click.echo(", ".join(f"{count} {result}" for result, count in counts.items()) + ".", err=True)
    ctx.exit(1 if counts["failed"] else 0)


@plugins.command()
@click.argument("name")
def new(name: str) -> None:
    """Write an installable package with a small working task, in ./taskzoo-NAME."""
    from taskzoo.scaffold import write_package

    folder = write_package(name, Path())
    click.echo(f"Wrote {folder}. Next:\n\n    pip install -e ./{folder}\n    taskzoo plugins check {name}", err=True)
