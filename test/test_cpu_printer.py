"""Every primitive of a mod as printed for C++, on scalars and on lanes, against its definition.

Each case scatters its values into a tensor of its own, so one backward kernel evaluates them all.
"""

import math

import torch
from raw_calls import RawCall
from test_cpu import DEVICE, KV, B, Q, qkv

from flexind.templates import cpu
from flexind.templates.mods.build import Term, argument, load
from flexind.templates.mods.primitives import PRIMITIVES
from flexind.templates.mods.program import Mod, Node, Scatter

LENGTH = 37
NUMBERS = "add sub mul abs minimum maximum eq lt le where"
FLOATS = f"{NUMBERS} div floor sqrt exp exp2 log log2 sin cos tanh erf"
INTEGERS = f"{NUMBERS} floordiv mod shl shr and or xor"
OPERATIONS = {
    torch.float32: FLOATS,
    torch.float64: FLOATS,
    torch.int32: INTEGERS,
    torch.int64: INTEGERS,
    torch.bool: "and or xor where",
}
UNARY = {"abs", "floor", "sqrt", "exp", "exp2", "log", "log2", "sin", "cos", "tanh", "erf"}
NARROW = [torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int16]


def operands(name, dtype):
    if dtype == torch.bool:
        x, y = torch.rand(2, LENGTH) < 0.5
    elif dtype.is_floating_point:
        x, y = torch.randn(2, LENGTH, dtype=dtype) * 3
        x[:8] = torch.tensor([0, 1e-6, -30, 30, math.inf, -math.inf, math.nan, 1])
        y[7:10] = torch.tensor([math.nan, 0, x[9]])
    else:
        x, y = torch.randint(-(2**31), 2**31, (2, LENGTH), dtype=dtype) * (1 + 2**20 * (dtype == torch.int64))
        y[:5] = x[:5]
        if name in ("floordiv", "mod"):
            x, y = x.abs(), y % 999 + 1
        elif name in ("shl", "shr"):
            y = y % 32
    return [x] if name in UNARY else [torch.rand(LENGTH) < 0.5, x, y] if name == "where" else [x, y]


class Cases:
    def __init__(self):
        self.raw = RawCall(DEVICE, *qkv(1, LENGTH, 1, 1, 1, dtype=torch.float64))
        self.raw.run(cpu.forward(self.raw.forward()))
        self.expected, self.scatters = {}, []
        self.found = torch.zeros(400, LENGTH, dtype=torch.float64)
        self.target = self.raw.describe("found", self.found)

    def load(self, tensor, *indices):
        return load(self.raw.describe(f"capture{len(self.raw.tensors)}", tensor), indices).node

    def add(self, name, node, expected):
        place = (B * 0 + len(self.scatters)).node, KV.node
        self.scatters.append(Scatter(self.target, place, Term(node).to(torch.float64).node))
        self.expected[name] = expected.double().expand(LENGTH)

    def check(self):
        self.raw.run(
            cpu.backward(self.raw.backward(Mod(argument("grad", torch.float64).node, None, tuple(self.scatters))))
        )
        for found, (name, expected) in zip(self.found, self.expected.items(), strict=False):
            tolerance = 1e-6 if "float32" in name else 1e-14 if "float64" in name else 0
            near_zero = tolerance if "erf" in name else 0
            torch.testing.assert_close(
                found, expected, rtol=tolerance, atol=near_zero, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}"
            )


def test_the_cases_name_every_primitive():
    assert set(" ".join(OPERATIONS.values()).split()) == set(PRIMITIVES)


def test_primitives():
    cases = Cases()
    for dtype, names in OPERATIONS.items():
        for name in names.split():
            primitive, tensors = PRIMITIVES[name], operands(name, dtype)
            expected, result = primitive.meaning(*tensors), torch.bool if primitive.compares else dtype
            on_lanes = Node(name, result, tuple(cases.load(tensor, KV) for tensor in tensors))
            on_scalars = Node(name, result, tuple(cases.load(tensor[20:], Q) for tensor in tensors))
            cases.add(f"{name} on lanes of {dtype}", on_lanes, expected)
            cases.add(f"{name} on one {dtype}", on_scalars, expected[20])
    cases.check()


def test_casts_and_loads():
    cases, keys = Cases(), torch.arange(LENGTH)
    values = torch.rand(LENGTH, dtype=torch.float64) * 120
    for source in (*OPERATIONS, *NARROW, torch.float8_e4m3fn):
        cases.add(f"load {source}", cases.load(values.to(source), KV), values.to(source))
    for source in OPERATIONS:
        given = values.to(source) * (1 if source.is_floating_point or source == torch.bool else -77)
        given = given.to(source)
        for dtype in (dtype for dtype in (*OPERATIONS, *NARROW) if dtype not in (source, torch.bool)):
            cases.add(f"{source} to {dtype}", Term(cases.load(given, KV)).to(dtype).node, given.to(dtype))
    table = torch.randn(LENGTH, 2 * LENGTH)
    cases.add("backwards", cases.load(table[0], 50 - KV), table[0, 50 - keys])
    cases.add("scattered", cases.load(table[0], (KV * 2).to(torch.int64)), table[0, keys * 2])
    cases.add("strided", cases.load(table, KV, Q + 3), table[:, 3])
    cases.add("two indices", cases.load(table, KV, KV + 1), table[keys, keys + 1])
    cases.check()
