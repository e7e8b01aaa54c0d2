"""The code that the README and the manual show."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def snippets(page, device, language="python"):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    return [block.replace('"cuda"', f'"{device}"') for block in blocks]
