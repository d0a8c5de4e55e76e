"""The contract suite as a pytest class. A plugin's tests subclass it:

class TestContract(Contract):
    task = "my-task"
"""

from typing import ClassVar

import pytest

from taskzoo import Bundle, Checkpoint, Model
from taskzoo.checkup import check_plugin
from taskzoo.host import Host
from taskzoo.testing.checks import Check, Skipped, all_checks
from taskzoo.testing.kit import Kit
from taskzoo.testing.subject import Subject, kit_of


class Contract:
    """Trains, exports and loads a task's tiny model once, and checks each step. Further tests can use its fixtures."""

    task: ClassVar[str]
    """The task whose `kit` hook gives the problem. Or override the `kit` fixture."""

    @pytest.fixture(scope="class")
    @classmethod
    def kit(cls, tmp_path_factory: pytest.TempPathFactory) -> Kit:
        return kit_of(Host().plugin(cls.task), tmp_path_factory.mktemp("kit"))

    @pytest.fixture(scope="class")
    @classmethod
    def subject(cls, kit: Kit, tmp_path_factory: pytest.TempPathFactory) -> Subject:
        return Subject(kit, tmp_path_factory.mktemp("subject"))

    @pytest.fixture(scope="class")
    @classmethod
    def checkpoint(cls, subject: Subject) -> Checkpoint:
        return subject.checkpoint

    @pytest.fixture(scope="class")
    @classmethod
    def bundle(cls, subject: Subject) -> Bundle:
        return subject.bundle

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, subject: Subject) -> Model:
        return subject.model

    def test_no_usual_mistake(self, kit: Kit) -> None:
        failed = [each.detail for each in check_plugin("task", kit.task, quick=True) if each.result == "failed"]
        assert not failed, " ".join(failed)

    @pytest.mark.parametrize("check", all_checks(), ids=lambda check: check.name)
    def test_contract(self, subject: Subject, check: Check) -> None:
        try:
            check.run(subject)
        except Skipped as reason:
            pytest.skip(str(reason))
