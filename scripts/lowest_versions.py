"""Print pip constraints that pin each dependency in setup.cfg to its declared minimum."""

import re
from pathlib import Path

for name, version in re.findall(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)", Path("setup.cfg").read_text()):
    print(f"{name}=={version}")
