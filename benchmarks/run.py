"""Measure speed, and write the manual's performance page. Run it with `make bench` on an idle machine.

`python benchmarks/run.py layers commands` measures only those tables, and keeps the page's others.
"""

import itertools
import platform
import re
import sys
from pathlib import Path

import commands
import growth
import images
import layers
import quality
import scores
import torch

from healthattn.errors import make_unknown_name_error
from healthattn.hardware import describe_device
from healthattn.runtime.paths import get_book_root

PAGE = get_book_root() / "book/manual/performance.md"
TABLES = {
    "layers": lambda: itertools.chain(layers.measure_on_cpu(), images.measure_rows()),
    "operators": layers.profile_operators,
    "scores": scores.measure_rows,
    "quality": quality.measure_rows,
    "growth": growth.measure_rows,
    "commands": commands.measure_commands,
    "samples": commands.tabulate_samples,
    "chapters": commands.measure_chapters,
}

if __name__ == "__main__":
    for name in set(sys.argv[1:]) - TABLES.keys():
        sys.exit(str(make_unknown_name_error("table", name, TABLES)))
    machine = {"machine": describe_device(images.CPU), "torch": torch.__version__, "python": platform.python_version()}
    old = PAGE.read_text(encoding="utf-8")
    if sys.argv[1:] and machine["machine"] not in old:
        sys.exit("The page was measured on another machine, so measure every table.")
    tables = dict.fromkeys(TABLES, "") | dict(re.findall(r"<!-- (\w+) -->\n\|.*\n\|.*\n((?s:.*?))\n<!-- end", old))
    for name in sys.argv[1:] or TABLES:
        torch.manual_seed(0)
        tables[name] = "\n".join(print(row, flush=True) or row for row in TABLES[name]())
        template = Path(__file__).with_name("performance.md").read_text(encoding="utf-8")
        PAGE.write_text(template.format(**machine, **tables), encoding="utf-8")
