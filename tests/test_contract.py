"""The contract suite over every built-in task."""

import pytest

from taskzoo.host import Host, package_of
from taskzoo.testing.contract import Contract
from taskzoo.testing.subject import kit_of

TASKS = [entry.name for entry in Host().entries("task") if package_of(entry)[0] == "taskzoo"]


class TestContract(Contract):
    @pytest.fixture(scope="class", params=TASKS)
    @classmethod
    def kit(cls, request, tmp_path_factory):
        return kit_of(Host().plugin(request.param), tmp_path_factory.mktemp(request.param))
