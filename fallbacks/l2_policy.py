"""Writes a kernel's `L2Policy` into its PTX, since Triton 3.6 puts no hints on asynchronous copies."""

from __future__ import annotations

import re

from flexind.templates.launch import L2Policy

_COPY = re.compile(r"(?P<when>@\S+ )?cp\.async\.cg\.shared\.global \[ (?P<to>\S+) \+ 0 \](?P<rest>[^;]*);")
_STORE = re.compile(r"(?P<when>@\S+ )?st\.global(?P<rest>\.[^;]*);")


def _under(priority: str, instructions: str) -> str:
    return f"{{ .reg .b64 policy; createpolicy.fractional.L2::{priority}.b64 policy, 1.0; {instructions}, policy; }}"


def with_policy(ptx: str, policy: L2Policy) -> str:
    if policy == "drop_copies":
        # Where it can add a uniform register to the address, ptxas loses the policy and leaves an illegal instruction.
        # The mask keeps every address in a block's own shared memory as it is, and hides the sum.
        masked = r".reg .b32 to; and.b32 to, \g<to>, 0x3FFFF; "
        copy = r"\g<when>cp.async.cg.shared.global.L2::cache_hint [to]\g<rest>"
        return _COPY.sub(_under("evict_first", masked + copy), ptx)
    ptx = _COPY.sub(r"\g<when>cp.async.cg.shared.global.L2::128B [\g<to>]\g<rest>;", ptx)
    return _STORE.sub(_under("evict_last", r"\g<when>st.global.L2::cache_hint\g<rest>"), ptx)
