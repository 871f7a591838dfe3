"""The layers of `src/`, as docs/architecture.md lists them."""

import re
from pathlib import Path

SOURCE = Path(__file__).parents[2] / "src"

# From the top down. A module may use only those after it.
LAYERS = [
    "cli",
    "node",
    "management",
    "bridges",
    "shard",
    "protocols",
    "net",
    "client",
    "queues",
    "cluster",
    "raft",
    "auth",
    "audit",
    "definitions",
    "catalog",
    "storage",
    "routing",
    "message",
    "runtime",
    "config",
    "base",
]


def sources():
    """Each file's module, its path, and its code without comments and unit tests."""
    for path in sorted(SOURCE.glob("*/**/*.rs")):
        relative = path.relative_to(SOURCE)
        if "tests" not in relative.with_suffix("").parts:
            code = path.read_text().split("#[cfg(test)]\nmod tests {")[0]
            yield relative.parts[0], str(relative), re.sub(r"(?m)^\s*//.*$", "", code)


def modules_used_by(code):
    single = re.findall(r"\bcrate::(\w+)", code)
    groups = re.findall(r"\bcrate::\{([^;]*)\};", code)
    return {*single, *(word for group in groups for word in re.findall(r"\w+", group))} & set(LAYERS)


def test_every_module_has_a_layer():
    assert {module for module, _, _ in sources()} <= set(LAYERS)


def test_a_module_uses_only_those_below_it():
    upward = [
        f"{path} uses {used}"
        for module, path, code in sources()
        for used in sorted(modules_used_by(code))
        if LAYERS.index(used) < LAYERS.index(module)
    ]
    assert upward == []


def test_only_the_raft_driver_names_the_raft_crate():
    names_crate = re.compile(r"(?<![\w:])(::)?raft::")
    assert [path for module, path, code in sources() if module != "raft" and names_crate.search(code)] == []


def test_only_the_runtime_names_glommio():
    assert [path for module, path, code in sources() if module != "runtime" and "glommio::" in code] == []
