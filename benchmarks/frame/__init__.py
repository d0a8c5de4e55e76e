"""What a suite is written with."""

from frame.suite import MEMORY, STARTUP, Case, Peer, Target, Workload, sample
from taskzoo.bench.race import split

__all__ = ["MEMORY", "STARTUP", "Case", "Peer", "Target", "Workload", "sample", "split"]
