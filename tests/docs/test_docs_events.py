"""The pages on events: the sample event, and the chat message, which goes to a server on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from doc_blocks import ANY_PORT, PAGES, covers, find, shape, shell
from published import events_in

from hangless.record._events import decode_event, encode_event

REFERENCE = "docs/reference/events.md"
HOW_TO = "docs/how-to/get-a-message.md"


@covers(REFERENCE, "hangless-event")
def test_the_sample_and_the_table_have_every_field(block):
    fields = json.loads(encode_event(decode_event(block.text)))
    assert fields == json.loads(block.text)
    assert [name for name in fields if f"`{name}`" not in PAGES[REFERENCE].read_text()] == []


@pytest.fixture
def chat():
    """A webhook. Its `posts` has the type and the body of each request."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.posts.append((self.headers["Content-Type"], json.loads(body)))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts = []
        server.variables = {"WEBHOOK_URL": f"http://127.0.0.1:{server.server_port}/", "no_proxy": "127.0.0.1"}
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


TAKES_ANOTHER_BRANCH = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(4))
dist.all_reduce(torch.ones(4)) if dist.get_rank() else dist.barrier()
"""


@covers(HOW_TO, "urlopen", "--on-verdict", "Job 4711 failed")
def test_the_chat_gets_one_message(blocks, chat, tmp_path):
    hook, command, message = blocks
    (tmp_path / "notify.py").write_text(hook.text)
    (tmp_path / "train.py").write_text(TAKES_ANOTHER_BRANCH)
    ended = shell(command.text, tmp_path, SLURM_JOB_ID="4711", **ANY_PORT, **chat.variables)
    assert (ended.returncode, "on_verdict" in ended.stderr) == (1, False), ended.stderr
    [(content_type, body)] = chat.posts
    assert content_type == "application/json"
    assert shape(body["text"]) == shape(message.text.replace("node1", socket.gethostname()))
    assert len(events_in(tmp_path / "jobs")) == 1


def test_an_exceptions_text_stays_text_in_the_chat(chat, tmp_path):
    (tmp_path / "notify.py").write_text(find(HOW_TO, "urlopen").text)
    event = json.loads(find(REFERENCE, "hangless-event").text) | {"summary": 'rank 1 raised "<!channel>"'}
    (tmp_path / "event.json").write_text(json.dumps(event))
    assert shell("python notify.py < event.json", tmp_path, **chat.variables).returncode == 0
    [(_, body)] = chat.posts
    assert 'rank 1 raised "&lt;!channel&gt;"' in body["text"]
