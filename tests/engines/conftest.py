"""The engines are not in the development environment: `make test-engines` adds one release at a time."""

from importlib.util import find_spec

collect_ignore_glob = [f"test_{engine}*.py" for engine in ("vllm", "sglang") if find_spec(engine) is None]
