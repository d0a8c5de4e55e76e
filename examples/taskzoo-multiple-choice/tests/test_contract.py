from taskzoo.testing.contract import Contract


class TestContract(Contract):
    task = "multiple-choice"

    def test_the_order_of_the_choices_does_not_matter(self, model):
        asked = [{"question": "Which is a fruit?", "choices": each} for each in (["pear", "saw"], ["saw", "pear"])]
        assert [each.text for each in model.predict(asked)] == ["pear", "pear"]
