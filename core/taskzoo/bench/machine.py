"""The hardware that a figure belongs to."""

import platform
from pathlib import Path
from typing import Any

_FEATURES = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "amx_int8", "asimddp", "i8mm")


def describe_machine(threads: int, device: str = "cpu") -> dict[str, Any]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    info = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    flags = (info.get("flags") or info.get("Features") or "").split()
    return {
        "cpu": info.get("model name") or platform.processor() or platform.machine(),
        "features": [name for name in _FEATURES if name in flags],
        "threads": threads,
        "device": device,
    }


def machine_line(machine: dict[str, Any]) -> str:
    features = f" ({', '.join(machine['features'])})" if machine["features"] else ""
    device = "" if machine["device"] == "cpu" else f", on {machine['device']}"
    return f"{machine['cpu']}{features}, {machine['threads']} thread{'s' * (machine['threads'] > 1)}{device}"
