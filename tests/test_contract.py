"""The contract suite over every built-in task. Each has its problem in kits/, in a file of its name."""

from importlib import import_module

import pytest

from taskzoo.host import Host, package_of
from taskzoo.testing.contract import Contract

TASKS = [entry.name for entry in Host().entries("task") if package_of(entry)[0] == "taskzoo"]


class TestContract(Contract):
    @pytest.fixture(scope="class", params=TASKS)
    @classmethod
    def kit(cls, request, tmp_path_factory):
        return import_module(f"kits.{request.param}").kit(tmp_path_factory.mktemp(request.param))
