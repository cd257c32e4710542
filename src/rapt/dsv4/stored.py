"""The version of a pickled cache, which holds only plain data and tensors so that later releases can open it."""

from typing import Any

VERSION = 2  # 1 has no dtype, kv_format or numerics


def versioned(**fields: object) -> dict[str, Any]:
    return {"version": VERSION, **fields}


def check_version(stored: dict[str, Any]) -> None:
    if (version := stored.get("version")) not in range(1, VERSION + 1):
        raise ValueError(
            f"the stored cache has format version {version}, but this release of Rapt reads up to version {VERSION}; "
            "open it with the release that stored it, or a later one"
        )
