"""Training as the libraries' example scripts do it: the stock trainer, with each batch padded to its longest row.

python transformers_training.py TASK BASE DATA.jsonl OUTPUT SETTINGS_JSON
"""

import json
import sys
from pathlib import Path

import transformers as tf


def train(task, base, data, output, *, batch_size, learning_rate, seed, max_length=None, device="cpu", **own):
    tf.set_seed(seed)
    records = [json.loads(line) for line in Path(data).read_text("utf-8").splitlines()]
    settings = {
        "output_dir": str(output),
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch_size,
        "learning_rate": learning_rate,
        "warmup_steps": 0.1,
        "seed": seed,
        "use_cpu": device == "cpu",
        "bf16": device == "cuda",
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if task == "embedding":
        embedding(str(base), records, max_length, device, settings)
        return
    tokenizer = tf.AutoTokenizer.from_pretrained(base)
    model, rows, collator = TASKS[task](base, tokenizer, records, max_length, **own)
    run(tf.Trainer(model, tf.TrainingArguments(**settings), collator, rows))
    model.save_pretrained(output)
    tokenizer.save_pretrained(output)


def run(trainer):
    trainer.remove_callback(tf.PrinterCallback)
    trainer.train()


def embedding(base, records, max_length, device, settings):
    """The cosine loss for pairs with a score, and else the ranking loss."""
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import losses

    model, scored = st.SentenceTransformer(base, device=device), "score" in records[0]
    model.max_seq_length = max_length or model.max_seq_length
    sampler = "batch_sampler" if scored else "no_duplicates"
    arguments = st.SentenceTransformerTrainingArguments(**settings, batch_sampler=sampler)
    loss = (losses.CosineSimilarityLoss if scored else losses.MultipleNegativesRankingLoss)(model)
    run(st.SentenceTransformerTrainer(model, arguments, Dataset.from_list(records), loss=loss))
    model.save(settings["output_dir"], create_model_card=False)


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

if __name__ == "__main__":
    train(*sys.argv[1:5], **json.loads(sys.argv[5]))
