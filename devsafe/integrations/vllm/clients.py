"""The two ways to reach vLLM's workers: an `LLM` in this process, and a server's HTTP endpoints."""

import contextlib
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from devsafe import DevsafeError

# The reply of the first replica, and a message from each other replica that would reply otherwise.
Replies = tuple[dict[str, Any], list[str]]


class Offline:
    def __init__(self, llm: Any) -> None:
        config = llm.llm_engine.vllm_config.weight_transfer_config
        if config is None or config.backend != "devsafe":
            raise DevsafeError(
                'Make the LLM with weight_transfer_config=WeightTransferConfig(backend="devsafe").'
            )
        self.llm = llm

    def paused(self) -> contextlib.nullcontext[None]:
        """Nothing runs between two calls of `generate`, which returns only once every replica has finished."""
        return contextlib.nullcontext()

    def call(self, method: str, name: str) -> Replies:
        # An LLM's replicas share experts and a process group, through which their workers have agreed.
        return self.llm.collective_rpc(method, args=(name,))[0], []

    def reset_caches(self) -> None:
        if not self.llm.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
            raise DevsafeError("vLLM has the new weights, but could not reset its prefix cache. Sync again.")
        self.llm.llm_engine.reset_encoder_cache()

    def get_version(self) -> str:
        return self.llm.get_weight_version()

    def set_version(self, version: str) -> None:
        self.llm.update_weight_version(version)


class Server:
    def __init__(self, url: str) -> None:
        if not url.startswith(("http://", "https://")):
            raise ValueError(
                f"Expected an LLM or a server's URL, such as http://127.0.0.1:8000, not {url!r}."
            )
        self.url = url.rstrip("/")
        config = self._request("GET", "/server_info?config_format=json")["vllm_config"]
        transfer, parallel = config["weight_transfer_config"], config["parallel_config"]
        if transfer is None or transfer["backend"] != "devsafe":
            raise DevsafeError(
                f"""Start the server at {self.url} with --weight-transfer-config '{{"backend": "devsafe"}}'."""
            )
        if parallel["data_parallel_external_lb"] or parallel["data_parallel_hybrid_lb"]:
            raise DevsafeError(
                f"The server at {self.url} reaches only some of its data-parallel replicas. Start one server for "
                "all of them, with --data-parallel-size and no external or hybrid load balancing."
            )
        self.replicas = parallel["data_parallel_size"]

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Requests wait meanwhile, so that none meets new weights with old caches."""
        if self._request("GET", "/is_paused")["is_paused"]:
            yield
            return
        try:
            self._request("POST", "/pause?mode=keep&clear_cache=false")
            yield
        finally:
            self._request("POST", "/resume")

    def call(self, method: str, name: str) -> Replies:
        reply = self._request("POST", "/collective_rpc", method=method, args=[name])["results"][0]
        # The server calls every replica, but passes on only the first one's reply, or any one's error.
        objections = []
        for replica in range(1, self.replicas):
            arguments = [str(replica), json.dumps(reply)]
            try:
                self._request("POST", "/collective_rpc", method="devsafe_confirm", args=arguments)
            except DevsafeError as error:
                objections.append(str(error))
        return reply, objections

    def reset_caches(self) -> None:
        path = "/reset_prefix_cache?reset_running_requests=true&reset_external=true"
        if not self._request("POST", path)["success"]:
            raise DevsafeError(
                "The server has the new weights, but could not reset its prefix cache. Sync again."
            )
        self._request("POST", "/reset_encoder_cache")

    def get_version(self) -> str:
        return self._request("GET", "/weight_info")["weight_version"]

    def set_version(self, version: str) -> None:
        self._request("POST", "/update_weight_version", new_version=version)

    def _request(self, verb: str, path: str, **body: Any) -> Any:
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}, method=verb
        )
        # The server is on the trainer's machine or beside it. A proxy from the environment would lead elsewhere.
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(request) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            if error.code == 404:
                raise DevsafeError(
                    f"{request.full_url} was not found. Start the server with VLLM_SERVER_DEV_MODE=1, and give "
                    "its URL without /v1."
                ) from None
            answer = error.read().decode(errors="replace")
            raise DevsafeError(f"{request.full_url} answered {error.code}: {answer}") from None
        except OSError as error:
            raise DevsafeError(
                f"No answer came from {request.full_url}: {error}. Check that the server is running at that URL."
            ) from None
