"""A peer as a program of its own: `standalone.py SCRIPT CONFIG PORT`, or `SCRIPT CONFIG KEYWORDS INPUT OUTPUT`.

The first serves `{"inputs": ..., "parameters": ...}` on a loopback port. The second reads and writes JSON lines, as
`taskzoo run` does. CONFIG and KEYWORDS are JSON.
"""

import importlib
import sys
from pathlib import Path

import orjson


def dumps(value):
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_APPEND_NEWLINE)


def run(runner, keywords, source, destination):
    records = map(orjson.loads, Path(source).read_bytes().splitlines())
    inputs = [each if len(each) > 1 else each["text"] for each in records]
    results = runner.predict(inputs, **orjson.loads(keywords))
    with Path(destination).open("wb") as file:
        file.writelines(dumps({"input": a, "result": b}) for a, b in zip(inputs, results, strict=True))


def serve(runner, port):
    import uvicorn
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route

    # On the event loop, which is quickest for one client.
    async def results(request):
        body = orjson.loads(await request.body())
        return Response(dumps(runner.predict(body["inputs"], **body["parameters"])), media_type="application/json")

    app = Starlette(
        routes=[Route("/ready", lambda _: Response()), Route("/models/m/results", results, methods=["POST"])]
    )
    uvicorn.run(app, host="127.0.0.1", port=int(port), access_log=False)


if __name__ == "__main__":
    script, config, *rest = sys.argv[1:]
    (serve if len(rest) == 1 else run)(importlib.import_module(script).Runner(orjson.loads(config)), *rest)
