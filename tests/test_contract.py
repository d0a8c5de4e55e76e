"""The contract suite over every built-in task."""

import pytest

from taskzoo.host import Host, package_of
from taskzoo.testing.checks import all_checks
from taskzoo.testing.contract import Contract
from taskzoo.testing.subject import kit_of

TASKS = [entry.name for entry in Host().entries("task") if package_of(entry)[0] == "taskzoo"]


class TestContract(Contract):
    @pytest.fixture(scope="class", params=TASKS)
    @classmethod
    def kit(cls, request, tmp_path_factory):
        return kit_of(Host().plugin(request.param), tmp_path_factory.mktemp(request.param))

    # test_targets.py tries every task on the other targets, from one trace for them all.
    @pytest.mark.parametrize("check", all_checks(targets=False), ids=lambda check: check.name)
    def test_contract(self, subject, check):
        super().test_contract(subject, check)
