"""The examples in the manual run, and print what their comments say."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
PAGES = "".join((REPOSITORY / page).read_text() for page in ("README.md", "docs/queues.md", "docs/keys.md"))
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGES, re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=["first_message", "priorities", "retries", "payments"])
def test_example_prints_what_it_promises(broker, example):
    promised = ", ".join(re.findall(r"print\(.*  # (.*)", example)).split(", ")
    program = example.replace("BlockingConnection()", f"BlockingConnection(pika.URLParameters({broker.amqp_url()!r}))")
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60, check=True)
    assert run.stdout.split() == promised
