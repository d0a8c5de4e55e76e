"""Questions with their choices, and perhaps the right one."""

import taskzoo
from taskzoo import Column, Shape

QUESTION = Shape("question", (Column("question"), Column("choices", ("options",), kind="any")))
ANSWERED = Shape("answered", (*QUESTION.columns, Column("answer")))


def check_question(item):
    if not isinstance(item, dict) or not isinstance(item.get("choices"), list | tuple) or len(item["choices"]) < 2:
        raise taskzoo.InputError('it must be {"question": TEXT, "choices": [TEXT, TEXT, ...]}.')
    return {
        "question": taskzoo.check_text(item.get("question"), "its question"),
        "choices": [taskzoo.check_text(choice, "each choice") for choice in item["choices"]],
    }


def read(data, *shapes):
    """The questions, and each one's answer or None."""
    questions, answers = [], []
    for record in data.records(*shapes):
        try:
            question, answer = check_question(dict(record.values)), record.values.get("answer")
            if answer not in (None, *question["choices"]):
                raise taskzoo.InputError("its answer must be the text of one of its choices.")
        except taskzoo.InputError as error:
            raise taskzoo.DataError(f"{record.place}: {error}") from None
        questions.append(question)
        answers.append(answer)
    return questions, answers


def read_samples(data):
    questions, answers = read(data, ANSWERED, QUESTION)
    return taskzoo.Samples(questions, labelled=None not in answers)
