"""A stand-in for OpenAI's chat completions, with its documented replies, headers and errors. It keeps a bill.

A word in a prompt decides how it is answered: CUT, REFUSE, FILTER, LONG (too long), SLOPPY (breaks the schema once),
WRONG (always), FLAKY (a 500 at first) and HOLD (until `release` is set).
"""

import json
import math
import threading
import time
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

KEY = "sk-test-0123456789abcdefghij"
MODEL = "small-1"
PRICE = {"input": 2.0, "output": 8.0}
SCHEMA = {
    "type": "object",
    "properties": {"positive": {"type": "boolean"}, "words": {"type": "integer"}},
    "required": ["positive", "words"],
    "additionalProperties": False,
}


class Billed(NamedTuple):
    at: float
    prompt: str
    input_tokens: int
    output_tokens: int
    is_a_correction: bool


class ApiError(Exception):
    def __init__(self, status, message, kind="invalid_request_error", code=None, param=None, headers=None):
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}
        self.headers = headers or {}


class SlidingLimit:
    """No `seconds` may hold more than `most`."""

    def __init__(self, most, seconds):
        self.most, self.seconds = most, seconds
        self._log = deque()

    def wait_for(self, amount, now):
        while self._log and self._log[0][0] <= now - self.seconds:
            self._log.popleft()
        excess = sum(size for _, size in self._log) + amount - self.most
        for at, size in self._log:
            if excess <= 0:
                break
            excess -= size
            if excess <= 0:
                return at + self.seconds - now
        return 0

    def take(self, amount, now):
        self._log.append((now, amount))


class BucketLimit:
    """It refills evenly, and holds `most`, or `burst` if that is given."""

    def __init__(self, most, seconds, burst=None):
        self.most, self.seconds = most, seconds
        self._size = self._level = burst or most
        self._at = None

    def wait_for(self, amount, now):
        per_second = self.most / self.seconds
        self._level = min(self._size, self._level + (now - (self._at or now)) * per_second)
        self._at = now
        return max(amount - self._level, 0) / per_second

    def take(self, amount, now):
        self._level -= amount


def answer_to(prompt):
    return {"positive": "great" in prompt, "words": len(prompt.split())}


def _text_of(message):
    content = message["content"]
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


class StandIn(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.limits = {}  # by "requests" or "tokens"
        self.seconds = 0  # that an answer takes
        self.credit = math.inf  # in answers
        self.release = threading.Event()
        self.bill = []
        self.requests = []
        self.statuses = Counter()
        self._failed_once = set()
        self._lock = threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.release.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that was killed has hung up."""

    @property
    def tokens(self):
        return sum(one.input_tokens + one.output_tokens for one in self.bill)

    @property
    def dollars(self):
        return (
            sum(one.input_tokens * PRICE["input"] + one.output_tokens * PRICE["output"] for one in self.bill)
            / 1e6
        )

    def first_calls(self):
        """How often each prompt was paid for, apart from corrections."""
        return Counter(one.prompt for one in self.bill if not one.is_a_correction)

    def complete(self, path, key, body):
        self._check(path, key, body)
        messages = body["messages"]
        prompt = _text_of(next(message for message in messages if message["role"] == "user"))
        is_a_correction = any(message["role"] == "assistant" for message in messages)
        message, reason = self._message_for(body, prompt, is_a_correction)
        input_tokens = 3 + sum(4 + math.ceil(len(_text_of(one)) / 4) for one in messages)
        output_tokens = (
            body.get("max_tokens", 4096) if reason == "length" else len(str(message["content"])) // 3
        )
        with self._lock:
            now = time.monotonic()
            if "FLAKY" in prompt and prompt not in self._failed_once:
                self._failed_once.add(prompt)
                raise ApiError(500, "The server had an error while processing your request.", "server_error")
            self._admit({"requests": 1, "tokens": input_tokens + output_tokens}, now)
            self.bill.append(Billed(now, prompt, input_tokens, output_tokens, is_a_correction))
        if "HOLD" in prompt:
            self.release.wait()
        time.sleep(self.seconds)
        usage = {
            "prompt_tokens": input_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": input_tokens + output_tokens,
        }
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "model": MODEL,
            "choices": [choice],
            "usage": usage,
        }

    def _check(self, path, key, body):
        self.requests.append(body)
        if path != "/v1/chat/completions":
            raise ApiError(404, f"Invalid URL (POST {path})")
        if key != f"Bearer {KEY}":
            raise ApiError(401, f"Incorrect API key provided: {key[7:]}.", code="invalid_api_key")
        if body["model"] != MODEL:
            raise ApiError(404, f"The model `{body['model']}` does not exist.", code="model_not_found")
        for field in body.keys() - {"model", "messages", "response_format", "max_tokens", "temperature"}:
            raise ApiError(400, f"Unknown parameter: '{field}'.", code="unknown_parameter", param=field)
        if "LONG" in str(body["messages"]):
            message = "This model's maximum context length is 8192 tokens."
            raise ApiError(400, message, code="context_length_exceeded", param="messages")

    def _message_for(self, body, prompt, is_a_correction):
        message = {"role": "assistant", "content": f"About: {prompt[-20:]}", "refusal": None}
        if "response_format" in body:
            message["content"] = json.dumps(answer_to(prompt))
        if "WRONG" in prompt or ("SLOPPY" in prompt and not is_a_correction):
            message["content"] = '{"positive": "maybe", "words": 1}'
        if "REFUSE" in prompt:
            message |= {"content": None, "refusal": "I cannot help with that."}
        if "CUT" in prompt:
            return message | {"content": '{"positi'}, "length"
        return message, "content_filter" if "FILTER" in prompt else "stop"

    def _admit(self, amounts, now):
        if len(self.bill) >= self.credit:
            raise ApiError(
                429, "You exceeded your current quota.", "insufficient_quota", "insufficient_quota"
            )
        for kind, limit in self.limits.items():
            if wait := limit.wait_for(amounts[kind], now):
                headers = {
                    "retry-after": math.ceil(wait),
                    f"x-ratelimit-limit-{kind}": limit.most,
                    f"x-ratelimit-remaining-{kind}": 0,
                    f"x-ratelimit-reset-{kind}": f"{math.ceil(1000 * wait)}ms",
                }
                raise ApiError(
                    429, f"Rate limit reached for {MODEL}.", kind, "rate_limit_exceeded", None, headers
                )
        for kind, limit in self.limits.items():
            limit.take(amounts[kind], now)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            status, headers = 200, {}
            reply = self.server.complete(self.path, self.headers["Authorization"], body)
        except ApiError as error:
            status, headers, reply = error.status, error.headers, error.body
        self.server.statuses[status] += 1
        data = json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {
            "Content-Type": "application/json",
            "Content-Length": len(data),
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
