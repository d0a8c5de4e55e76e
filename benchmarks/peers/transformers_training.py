"""Training as transformers' example scripts do it: the stock Trainer, with each batch padded to its longest row."""

import json

import transformers as tf


def train(task, base, data, output, *, max_length, batch_size, learning_rate, seed, pack=False):
    tf.set_seed(seed)
    records = [json.loads(line) for line in data.read_text("utf-8").splitlines()]
    tokenizer = tf.AutoTokenizer.from_pretrained(base)
    model, rows, collator = TASKS[task](base, tokenizer, records, max_length, **({"pack": True} if pack else {}))
    arguments = tf.TrainingArguments(
        str(output),
        num_train_epochs=1,
        per_device_train_batch_size=batch_size,
        learning_rate=learning_rate,
        warmup_steps=0.1,
        seed=seed,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
    )
    trainer = tf.Trainer(model, arguments, collator, rows)
    trainer.remove_callback(tf.PrinterCallback)
    trainer.train()
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)


def with_labels(auto_class, base, labels):
    ids = {label: index for index, label in enumerate(sorted(set(labels)))}
    return auto_class.from_pretrained(base, label2id=ids, id2label=dict(enumerate(ids))), ids


def classification(base, tokenizer, records, max_length):
    model, ids = with_labels(tf.AutoModelForSequenceClassification, base, [each["label"] for each in records])
    rows = [{**tokenizer(x["text"], truncation=True, max_length=max_length), "label": ids[x["label"]]} for x in records]
    return model, rows, tf.DataCollatorWithPadding(tokenizer)


def ner(base, tokenizer, records, max_length):
    model, ids = with_labels(tf.AutoModelForTokenClassification, base, [tag for x in records for tag in x["tags"]])
    rows = []
    for each in records:
        row = tokenizer(each["tokens"], is_split_into_words=True, truncation=True, max_length=max_length)
        words = row.word_ids()
        firsts = zip(words, [None, *words], strict=False)
        rows.append({**row, "labels": [-100 if x in (None, before) else ids[each["tags"][x]] for x, before in firsts]})
    return model, rows, tf.DataCollatorForTokenClassification(tokenizer)


def qa(base, tokenizer, records, max_length):
    windows = tokenizer(
        [each["question"] for each in records],
        [each["context"] for each in records],
        truncation="only_second",
        max_length=max_length,
        stride=(max_length - 16) // 4,  # taskzoo's overlap, so that both have as many windows
        return_overflowing_tokens=True,
    )
    rows = []
    for row, source in enumerate(windows.pop("overflow_to_sample_mapping")):
        first, text = records[source]["answer_start"], records[source]["answer"]
        span = [windows.char_to_token(row, at, 1) for at in (first, first + len(text) - 1)]
        start, end = (0, 0) if None in span else span
        rows.append({**{key: x[row] for key, x in windows.items()}, "start_positions": start, "end_positions": end})
    return tf.AutoModelForQuestionAnswering.from_pretrained(base), rows, tf.DataCollatorWithPadding(tokenizer)


def mlm(base, tokenizer, records, max_length, pack=False):
    texts = [each["text"] for each in records]
    if pack:
        ids = [token for row in tokenizer(texts)["input_ids"] for token in row]
        rows = [{"input_ids": ids[at : at + max_length]} for at in range(0, len(ids), max_length)]
    else:
        rows = [
            tokenizer(text, truncation=True, max_length=max_length, return_special_tokens_mask=True) for text in texts
        ]
    return tf.AutoModelForMaskedLM.from_pretrained(base), rows, tf.DataCollatorForLanguageModeling(tokenizer)


def generation(base, tokenizer, records, max_length):
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = [tokenizer(each["text"] + tokenizer.eos_token, truncation=True, max_length=max_length) for each in records]
    rows = [{**row, "labels": row["input_ids"]} for row in rows]
    return tf.AutoModelForCausalLM.from_pretrained(base), rows, tf.DataCollatorForSeq2Seq(tokenizer)


TASKS = {each.__name__: each for each in (classification, ner, qa, mlm, generation)}
