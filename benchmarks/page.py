"""Write docs/performance.md. `python benchmarks/page.py [SCRIPT ...]` runs those benchmarks, or all of them.

Each script prints its own section. Other sections are left unchanged.
"""

import re
import subprocess
import sys
from pathlib import Path

from fairgrid.files import write_atomically

BENCHMARK_DIRECTORY = Path(__file__).parent
PAGE = BENCHMARK_DIRECTORY.parent / "docs/performance.md"
SECTION_MARKER = re.compile(r"^<!-- benchmarks/(\w+)\.py -->\n", re.MULTILINE)


def main(script_names):
    introduction, *rest = SECTION_MARKER.split(PAGE.read_text("utf-8"))
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    if unknown := set(script_names) - sections.keys():
        sys.exit(f"{PAGE} has no section for {min(unknown)}; it has {', '.join(sections)}")
    for name in script_names or list(sections):
        print(f"Running {name}.py", file=sys.stderr)
        sections[name] = subprocess.check_output(
            [sys.executable, "-X", "utf8", BENCHMARK_DIRECTORY / f"{name}.py"]
        ).decode()
        marked_sections = (
            f"<!-- benchmarks/{name}.py -->\n{text.strip()}\n" for name, text in sections.items()
        )
        with write_atomically(PAGE) as file:
            file.write((introduction + "\n".join(marked_sections)).encode())


if __name__ == "__main__":
    main([Path(name).stem for name in sys.argv[1:]])
