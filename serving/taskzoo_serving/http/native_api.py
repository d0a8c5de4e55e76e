"""The routes that every task has."""

from typing import Any

from taskzoo.errors import InputError
from taskzoo.wire import WireRequest
from taskzoo_serving.http.caller import Caller
from taskzoo_serving.http.endpoint import Body, Endpoint, required
from taskzoo_serving.http.limits import without_nulls
from taskzoo_serving.http.service import Served


def _request(served: Served, body: Body, caller: Caller) -> WireRequest:
    inputs, parameters = required(body, "inputs"), body.pop("parameters", {})
    if not isinstance(parameters, dict):
        raise InputError("'parameters' must be an object, such as {\"top_k\": 3}.")
    # InferenceClient puts some parameters beside the inputs.
    if twice := [name for name, value in body.items() if parameters.get(name, value) not in (value, None)]:
        raise InputError(f"'{twice[0]}' is given twice, with different values. Leave one out.")
    return served.request(caller, inputs, {**without_nulls(parameters), **body})


def _answer(served: Served, body: Body, caller: Caller) -> Any:
    return served.wire.answer(_request(served, body, caller))


def _results(served: Served, body: Body, caller: Caller) -> Any:
    return served.wire.results(_request(served, body, caller))


ENDPOINTS = (
    Endpoint("", "native", "Run the model. The reply is what InferenceClient expects.", lambda _: 1, _answer),
    Endpoint("/results", "native", "Run the model. The reply is what predict gives in Python.", lambda _: 1, _results),
)
