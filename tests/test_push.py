"""`taskzoo push`, against a stand-in for the Hub on a loopback port."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import taskzoo

TOKEN = "stand-in-token"


class Hub(BaseHTTPRequestHandler):
    """Weights go by LFS, as on the Hub, and other files in the commit."""

    def do_GET(self):
        name = self.path.removeprefix("/api/models/")
        known = name in self.server.private
        self.answer({"id": name, "private": self.server.private.get(name), "sha": "0" * 40}, 200 if known else 404)

    def do_PUT(self):
        self.server.large[self.path.rpartition("/")[2]] = self.body()
        self.answer({})

    def do_POST(self):
        hub, body = self.server, self.body()
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer({"error": "Invalid credentials"}, 401)
        if "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if (value := line["value"]).get("path"):
                    large = line["key"] == "lfsFile"
                    hub.files[value["path"]] = hub.large[value["oid"]] if large else base64.b64decode(value["content"])
            return self.answer({"commitUrl": f"{hub.url}/me/model/commit/1", "commitOid": "1"})
        asked = json.loads(body)
        if self.path == "/api/repos/create":
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in hub.private else 200
            hub.private.setdefault(name, asked.get("private", asked.get("visibility") == "private"))
            return self.answer({"url": f"{hub.url}/{name}"}, status)
        if "/preupload/" in self.path:
            modes = {x["path"]: "lfs" if x["size"] > 100_000 else "regular" for x in asked["files"]}
            return self.answer(
                {"files": [{"path": x, "uploadMode": m, "shouldIgnore": False} for x, m in modes.items()]}
            )
        links = [x | {"actions": {"upload": {"href": f"{hub.url}/lfs/{x['oid']}"}}} for x in asked.get("objects", [])]
        return self.answer({"objects": links})

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def answer(self, value, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        vars(server).update(url=f"http://127.0.0.1:{server.server_port}", private={}, files={}, large={})
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_checkpoint_goes_up_private_and_whole_without_its_working_files(hub, embedding_checkpoint, tmp_path, command):
    folder = shutil.copytree(embedding_checkpoint, tmp_path / "model")
    (folder / "README.md").write_text("---\ntags: []\n---\n# A card\n")
    expected = {each.name: each.read_bytes() for each in folder.iterdir()}
    for name in ("stages/mlm/config.json", "runs/events", ".env"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("not for the Hub")
    assert command("push", folder, "me/model").stdout.strip() == f"{hub.url}/me/model"
    assert hub.private == {"me/model": True} and hub.files == expected and hub.large


def test_a_bundle_arrives_as_one_that_opens_and_a_damaged_one_stays(hub, bundle_copy, tmp_path, command):
    assert command("push", bundle_copy, "me/model", "--public", "--endpoint", hub.url).exit_code == 0
    assert hub.private == {"me/model": False}
    (tmp_path / "got").mkdir()
    for name, content in hub.files.items():
        (tmp_path / "got" / name).write_bytes(content)
    assert all(each.passed for each in taskzoo.verify(tmp_path / "got"))
    (bundle_copy / "tokenizer.json").write_text("{}")
    assert command("push", bundle_copy, "me/other").exit_code == 1 and "me/other" not in hub.private


def test_a_bundles_card_may_be_missing_but_not_a_link_to_another_file(hub, bundle_copy, tmp_path, command):
    card = bundle_copy / "README.md"
    card.symlink_to(card.rename(tmp_path / "blob"))
    assert command("push", bundle_copy, "me/model").exit_code == 0
    assert b"exported by taskzoo" in hub.files.pop("README.md")
    (tmp_path / "blob").write_text("private notes")
    assert "is a link to another file" in command("push", bundle_copy, "me/model").stderr
    card.unlink()
    assert command("push", bundle_copy, "me/model").exit_code == 0
    assert "README.md" not in hub.files


def test_nothing_goes_up_by_mistake(hub, embedding_checkpoint, tmp_path, command, monkeypatch):
    hub.private["me/open"] = False
    assert "exists and is public" in command("push", embedding_checkpoint, "me/open").stderr
    assert "not the folder of a checkpoint" in command("push", tmp_path, "me/model").stderr
    assert "cannot name a repository" in command("push", embedding_checkpoint, "a/b/c").stderr
    monkeypatch.setattr("huggingface_hub.get_token", lambda: None)
    assert "hf auth login" in command("push", embedding_checkpoint, "me/model").stderr
    assert not hub.files


def test_a_refusal_is_reported(hub, embedding_checkpoint, command, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "another")
    result = command("push", embedding_checkpoint, "me/model")
    assert result.exit_code == 1 and "Invalid credentials" in result.stderr and not hub.files
