"""sentence-transformers behind FastAPI, with OpenAI's route for embeddings. PEER_CONFIG holds the Runner's JSON."""

import base64
import json
import os

from fastapi import FastAPI, Response
from pydantic import BaseModel
from sentence_transformers_backend import Runner

config = json.loads(os.environ["PEER_CONFIG"])
runner = Runner(config)
app = FastAPI()


class Request(BaseModel):
    input: str


@app.get("/health")
async def health():
    return {}


# On the event loop: in FastAPI's thread pool, requests would fight over the cores and share one tokenizer.
@app.post("/v1/embeddings")
async def embeddings(request: Request):
    (vector,) = runner.predict([request.input], 1, config.get("torch_threads"))
    body = {"data": [{"index": 0, "embedding": base64.b64encode(vector.tobytes()).decode()}]}
    return Response(json.dumps(body), media_type="application/json")
