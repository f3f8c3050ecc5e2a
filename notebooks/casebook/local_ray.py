"""The one way in which this project starts Ray: on loopback, contacting nothing.

Left to its defaults, a Ray head probes a public DNS address, listens on every interface and queries cloud
metadata endpoints, even with usage statistics off.

`python -m casebook.local_ray OPTIONS` runs `shared_ray` with those options (JSON) until its input is closed. It
prints the variables, as JSON on one line.
"""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

# Ray reads these when it is imported.
QUIET = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_ADDRESS = "CASEBOOK_RAY_ADDRESS"


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _offline(env: dict[str, str]) -> Iterator[str]:
    """Set up the environment that keeps Ray on this machine, and give a folder for its files."""
    if "ray" in sys.modules and any(os.environ.get(name) != value for name, value in QUIET.items()):
        raise RuntimeError("Ray was imported too early to stay on loopback. Import casebook.local_ray first.")
    os.environ.update(QUIET)
    # The path is short because Ray's socket names must fit in 107 bytes.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        # With this file in HOME, Ray skips its cloud metadata queries.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        cache = os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")
        # Ray gives its workers a low priority, at which they starve on a busy machine.
        with _environment({"HOME": home, "XDG_CACHE_HOME": cache, "RAY_worker_niceness": "0", **env}):
            yield home


@contextlib.contextmanager
def local_ray(*, env: dict[str, str] | None = None, **options: Any) -> Iterator[ModuleType]:
    """Run a one-node Ray and give the `ray` module. Workers inherit `env`; `options` go to `ray.init`."""
    with _offline(env or {}) as home:
        import ray

        options["resources"] = {"TPU": 0, **options.get("resources", {})}
        options.setdefault("object_store_memory", 200 * 2**20)
        try:
            ray.init(address="local", include_dashboard=False, _temp_dir=home, **options)
            yield ray
        finally:
            ray.shutdown()


@contextlib.contextmanager
def shared_ray(**options: Any) -> Iterator[dict[str, str]]:
    """`local_ray` for other processes to use in turn. Gives the variables with which they can `join_ray`."""
    with local_ray(**options) as ray:
        # HOME holds the token, and the file that keeps Ray from its cloud queries.
        variables = {name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME")}
        variables |= {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
        yield {**variables, _ADDRESS: ray.get_runtime_context().gcs_address}


@contextlib.contextmanager
def join_ray(*, env: dict[str, str] | None = None, python: str | None = None) -> Iterator[ModuleType]:
    """Run a job on the `shared_ray` whose variables this process has, and give the `ray` module.

    Workers inherit `env`, and this process's simulator and sanitizer. `python` is the command that starts them.
    """
    import ray

    ours = {name: value for name, value in os.environ.items() if name.startswith(("DEVSAFE_", "PYTHONPATH"))}
    runtime_env: dict[str, Any] = {"env_vars": {**ours, **(env or {})}}
    if python:
        runtime_env["py_executable"] = python
    try:
        ray.init(address=os.environ[_ADDRESS], runtime_env=runtime_env)
        yield ray
    finally:
        ray.shutdown()


if "ray" not in sys.modules:
    os.environ.update(QUIET)

if __name__ == "__main__":
    with shared_ray(**json.loads(sys.argv[1]), log_to_driver=False) as shared:
        print(json.dumps(shared), flush=True)
        sys.stdin.read()
