import re
from pathlib import Path

from oracle import check_attention

import flexind


@flexind.config.patch(strict=True)
def test_the_example_runs_on_our_kernels():
    (source,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text("utf-8"), re.S)
    names = {}
    exec(source, names)
    inputs = (names[name].detach() for name in "qkv")
    check_attention(names["out"], *inputs, score_mod=lambda s, *_: 30 * (s / 30).tanh(), block_mask=names["window"])
