"""What a bundle's manifest says, for people: its model card, and the notes that `export` prints too."""

from taskzoo.bundle import Manifest
from taskzoo.lineage import whole_loss_lines


def model_card(manifest: Manifest) -> str:
    measures = "\n".join(
        f"| {each['name']} | {each['value']:.4g} | {each['limit']:.4g} |" for each in manifest.gate["measures"]
    )
    paragraphs = "".join(f"\n{note}\n" for note in notes(manifest))
    return f"""# {manifest.source["name"]}, exported by taskzoo

Task: {manifest.task}. Target: {manifest.target}. Precision: {manifest.precision}. Limit: {manifest.max_length} tokens.
The source model's licence, intended use and limits apply.

    taskzoo verify PATH
    taskzoo run PATH --input FILE

Agreement with the source in {manifest.gate["reference"]}, on {manifest.gate["samples"]} inputs:

| Measure | Value | Limit |
|---|---|---|
{measures}
{paragraphs}"""


def notes(manifest: Manifest) -> list[str]:
    """The whole loss from the original, if the source was shrunk; and whether a GPU's engine has run."""
    lines = whole_loss_lines(manifest.gate["original"]) if "original" in manifest.gate else []
    if checked_on := manifest.gate.get("engine_checked_on"):
        lines.append(f"The gate ran on the engine itself: {checked_on}.")
    elif manifest.device == "cuda":
        lines.append(
            "The engine is unchecked: the gate ran the same graph on a CPU. On the GPU that will serve it, run "
            "`taskzoo verify PATH`. Loading it there makes the same check."
        )
    return lines
