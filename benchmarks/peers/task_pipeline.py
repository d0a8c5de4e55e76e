"""transformers' pipeline for a `task`, on PyTorch or, given a `recipe`, on Optimum's dynamic int8 for ONNX Runtime.

Inputs are sorted by length, which the pipeline does not do, so that its batches hold little padding.
"""

import tempfile

import torch
import transformers

_OPTIMUM_CLASSES = {
    "token-classification": "ORTModelForTokenClassification",
    "question-answering": "ORTModelForQuestionAnswering",
    "fill-mask": "ORTModelForMaskedLM",
    "text-classification": "ORTModelForSequenceClassification",
}


def convert(config, folder):
    from optimum import onnxruntime as optimum

    model = getattr(optimum, _OPTIMUM_CLASSES[config["task"]]).from_pretrained(config["model"], export=True)
    recipe = getattr(optimum.AutoQuantizationConfig, config["recipe"])(
        is_static=False, **config.get("recipe_options", {})
    )
    with tempfile.TemporaryDirectory() as exported:
        model.save_pretrained(exported)
        optimum.ORTQuantizer.from_pretrained(exported).quantize(recipe, folder)


class Runner:
    def __init__(self, config):
        self._task, model = config["task"], config["model"]
        # With ONNX Runtime, PyTorch's waiting threads would only take cores from it.
        torch.set_num_threads(1 if "recipe" in config else config["threads"])
        if "recipe" in config:
            import onnxruntime
            from optimum import onnxruntime as optimum

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = config["threads"]
            model = getattr(optimum, _OPTIMUM_CLASSES[self._task]).from_pretrained(
                config["folder"], file_name="model_quantized.onnx", session_options=options
            )
        tokenizer = transformers.AutoTokenizer.from_pretrained(config["model"])
        self._pipeline = transformers.pipeline(self._task, model, tokenizer=tokenizer, device="cpu")
        self._keywords = config.get("keywords", {})

    def predict(self, inputs, batch_size):
        order = sorted(range(len(inputs)), key=lambda index: -len(str(inputs[index])))
        items = [inputs[index] for index in order]
        items = [{"text": x[0], "text_pair": x[1]} if isinstance(x, list | tuple) else x for x in items]
        found = self._pipeline(items, batch_size=batch_size, **self._keywords)
        if len(items) == 1 and self._task in ("question-answering", "fill-mask"):  # these unwrap a list of one
            found = [found]
        return [result for _, result in sorted(zip(order, found, strict=True))]

    def results(self, returned):
        if self._task == "token-classification":
            return [[{"label": x["entity_group"], "start": x["start"], "end": x["end"]} for x in xs] for xs in returned]
        if self._task == "question-answering":
            return [[{"text": x["answer"], "start": x["start"]}] for x in returned]
        if self._task == "fill-mask":
            return [[[{"token": x["token_str"].strip().removeprefix("##")} for x in xs]] for xs in returned]
        return returned
