"""Seeded graphs with two dynamic sizes, made of the steps that the rules rewrite."""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

# A size is the pair of values that it takes in two runs, so it is fixed if they are equal.
N, M = np.array([7, 13]), np.array([11, 17])
_LAST = 2**63 - 1


class Tensor(NamedTuple):
    name: str
    shape: list

    @property
    def rank(self):
        return len(self.shape)


def fixed(size):
    return np.array([size, size])


def is_fixed(size):
    return size[0] == size[1]


class RandomGraph:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.counter = itertools.count()
        self.opset = self.random.choice([11, 13, 14, 17, 18, 21])
        self.nodes, self.weights, self.inputs, self.pool = [], [], [], []
        for index in range(2):
            dims = self.random.choices(["n", "m", 1, 1, 2, 3, 4, 6], k=self.random.randint(1, 4))
            self.inputs.append(helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, dims))
            self.pool.append(
                Tensor(f"x{index}", [{"n": N, "m": M}[d] if d in ("n", "m") else fixed(d) for d in dims])
            )

    def model(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps = self.random.sample(steps, 5) + self.random.sample([self.step_reshape, self.step_transpose], 1)
        for _ in range(self.random.randint(4, 24)):
            source = self.pool[-1] if self.random.random() < 0.8 else self.random.choice(self.pool)
            result = self.random.choice(steps)(source) if source.rank else self.step_unsqueeze(source)
            if (
                result is not None
                and result.rank <= 6
                and math.prod(size[1] for size in result.shape) < 10**6
            ):
                self.pool.append(result)
        measured, tapped = self.random.choices(self.pool, k=2)
        results = [self.op("Identity", self.pool[-1].name), self.op("Identity", tapped.name)]
        outputs = [*results[: self.random.randint(1, 2)], self.op("Shape", measured.name)]
        ports = [*map(helper.make_empty_tensor_value_info, outputs)]
        graph = helper.make_graph(self.nodes, "random", self.inputs, ports, self.weights)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def op(self, kind, *inputs, outputs=1, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        results = [f"v{next(self.counter)}" for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, names, results, **attributes))
        return results[0] if outputs == 1 else results

    def with_ints(self, kind, source, name, numbers, since, **attributes):
        if self.opset < since:
            return self.op(kind, source, **{name: numbers}, **attributes)
        return self.op(kind, source, numbers, **attributes)

    def constant(self, elements):
        array = np.array(elements, np.int64 if isinstance(elements, list | int) else np.float32)
        self.weights.append(numpy_helper.from_array(array, f"c{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape):
        return self.numbers.uniform(0.3, 1, shape) * self.numbers.choice([-1, 1], shape)

    def axis(self, x):
        """An axis, and one of its two spellings."""
        axis = self.random.randrange(x.rank)
        return axis, self.random.choice([axis, axis - x.rank])

    def size(self, size):
        """A size as a list of one, read from any tensor that has it."""
        if is_fixed(size) and self.random.random() < 0.7:
            return self.constant([int(size[0])])
        places = [(x, axis) for x in self.pool for axis, own in enumerate(x.shape) if (own == size).all()]
        if not places:
            return self.constant([int(size[0])])
        x, axis = self.random.choice(places)
        shape = self.op("Shape", x.name)
        if self.random.random() < 0.5:
            return self.op("Slice", shape, [axis], [axis + 1])
        return self.with_ints("Unsqueeze", self.op("Gather", shape, axis), "axes", [0], 13)

    def step_unary(self, x):
        return Tensor(
            self.op(self.random.choice(["Relu", "Neg", "Tanh", "Abs", "Identity"]), x.name), x.shape
        )

    def step_number(self, x):
        kind, number = (
            self.random.choice(["Add", "Sub", "Mul", "Div"]),
            self.random.choice([0.0, 1.0, 2.0, 0.3]),
        )
        operands = [x.name, 1.0 if kind == "Div" and not number else number]
        return Tensor(
            self.op(kind, *operands[:: 1 if kind == "Div" else self.random.choice([1, -1])]), x.shape
        )

    def step_per_channel(self, x):
        axis, _ = self.axis(x)
        count = x.shape[axis][0] if is_fixed(x.shape[axis]) else 1
        weight = self.weight(count, *[1] * (x.rank - axis - 1))
        return Tensor(self.op(self.random.choice(["Add", "Sub", "Mul", "Div"]), x.name, weight), x.shape)

    def step_binary(self, x):
        def fits(z):
            pairs = zip(z.shape[::-1], x.shape[::-1], strict=False)
            return z.rank <= x.rank and all((a == b).all() or (a == 1).all() for a, b in pairs)

        other = self.random.choice([*filter(fits, self.pool)])
        return Tensor(self.op(self.random.choice(["Add", "Sub", "Max"]), x.name, other.name), x.shape)

    def step_cast(self, x):
        wide = self.op("Cast", x.name, to=TensorProto.DOUBLE)
        return Tensor(self.op("Cast", wide, to=TensorProto.FLOAT), x.shape)

    def step_transpose(self, x):
        perm = self.random.sample(range(x.rank), x.rank)
        return Tensor(self.op("Transpose", x.name, perm=perm), [x.shape[axis] for axis in perm])

    def step_detour(self, x):
        perm = self.random.sample(range(x.rank), x.rank)
        self.pool.append(Tensor(self.op("Transpose", x.name, perm=perm), [x.shape[axis] for axis in perm]))
        inner = [self.step_per_channel, self.step_binary, self.step_pad, self.step_concat, self.step_split]
        for step in self.random.choices(inner, k=2):
            self.pool.append(step(self.pool[-1]) or self.pool[-1])
        back, x = np.argsort(perm).tolist(), self.pool[-1]
        return Tensor(self.op("Transpose", x.name, perm=back), [x.shape[axis] for axis in back])

    def step_reshape(self, x):
        groups = []
        for size in x.shape:
            if groups and self.random.random() < 0.35:
                groups[-1].append(size)
            elif is_fixed(size) and size[0] % 2 == 0 and size[0] and self.random.random() < 0.5:
                groups += self.random.sample([[fixed(2)], [size // 2]], 2)
            else:
                groups.append([size])
        if self.random.random() < 0.2:
            self.random.shuffle(groups)
        shape, parts = [math.prod(group) for group in groups], []
        for group in groups:
            parts.append(self.size(group[0]))
            for size in group[1:]:
                parts[-1] = self.op("Mul", parts[-1], self.size(size))
        attributes = {"allowzero": 1} if self.opset >= 14 and self.random.random() < 0.4 else {}
        if not attributes and self.random.random() < 0.4:
            parts[self.random.randrange(len(parts))] = [-1]
        return Tensor(self.op("Reshape", x.name, self.op("Concat", *parts, axis=0), **attributes), shape)

    def step_unsqueeze(self, x):
        axis = self.random.randint(0, x.rank)
        name = self.with_ints(
            "Unsqueeze", x.name, "axes", [self.random.choice([axis, axis - x.rank - 1])], 13
        )
        return Tensor(name, [*x.shape[:axis], fixed(1), *x.shape[axis:]])

    def step_squeeze(self, x):
        axis, spelled = self.axis(x)
        if (x.shape[axis] != 1).any():
            halves = [math.prod(part, start=fixed(1)) for part in (x.shape[:axis], x.shape[axis:])]
            return Tensor(self.op("Flatten", x.name, axis=spelled), halves)
        return Tensor(
            self.with_ints("Squeeze", x.name, "axes", [spelled], 13), x.shape[:axis] + x.shape[axis + 1 :]
        )

    def resized(self, name, x, axis, size):
        return Tensor(name, [*x.shape[:axis], size, *x.shape[axis + 1 :]])

    def step_slice(self, x):
        axis, spelled = self.axis(x)
        forward = [(0, _LAST, 1), (1, _LAST, 1), (0, -1, 1), (-2, _LAST, 1), (0, _LAST, 2), (1, -1, 1)]
        short = [(0, 1, 1), (0, 2, 1), (2, 6, 1), (3, 0, -2)] if is_fixed(x.shape[axis]) else []
        start, end, step = self.random.choice([*forward, *short, (-1, -_LAST, -1)])
        size = np.array([len(range(n)[start:end:step]) for n in x.shape[axis]])
        ends = self.size(x.shape[axis]) if end == _LAST and self.random.random() < 0.5 else [end]
        return self.resized(self.op("Slice", x.name, [start], ends, [spelled], [step]), x, axis, size)

    def step_split(self, x):
        axis, spelled = self.axis(x)
        if not is_fixed(x.shape[axis]) or (size := int(x.shape[axis][0])) < 2:
            return None
        cut = self.random.randrange(1, size)
        if self.random.random() < 0.5:
            parts = self.with_ints("Split", x.name, "split", [cut, size - cut], 13, axis=spelled, outputs=2)
        else:
            parts = [self.op("Slice", x.name, [a], [b], [spelled]) for a, b in ((0, cut), (cut, _LAST))]
        parts[0] = self.step_number(Tensor(parts[0], x.shape)).name
        return Tensor(self.op("Concat", *self.random.sample(parts, 2), axis=axis), x.shape)

    def step_concat(self, x):
        axis, spelled = self.axis(x)
        other = self.step_unary(x).name
        return self.resized(self.op("Concat", x.name, other, axis=spelled), x, axis, 2 * x.shape[axis])

    def step_pad(self, x):
        pads = self.random.choices([0, 0, 0, 1], k=2 * x.rank)
        shape = [size + pads[axis] + pads[axis + x.rank] for axis, size in enumerate(x.shape)]
        return Tensor(self.op("Pad", x.name, pads), shape)

    def step_expand(self, x):
        sizes = [size for z in self.pool for size in z.shape]
        shape = [self.random.choice(sizes) if (size == 1).all() else size for size in x.shape]
        target = self.op("Concat", *map(self.size, shape), axis=0)
        if self.random.random() < 0.3:
            return Tensor(self.op("Add", x.name, self.op("ConstantOfShape", target)), shape)
        return Tensor(self.op("Expand", x.name, target), shape)

    def step_gather(self, x):
        axis, spelled = self.axis(x)
        if not x.shape[axis].all():
            return None
        name = self.op("Gather", x.name, self.random.choice([0, -1]), axis=spelled)
        return Tensor(name, x.shape[:axis] + x.shape[axis + 1 :])

    def step_reduce(self, x):
        (axis, _), keeps = self.axis(x), self.random.randint(0, 1)
        name = self.with_ints("ReduceSum", self.op("Tanh", x.name), "axes", [axis], 13, keepdims=keeps)
        return Tensor(name, [*x.shape[:axis], *[fixed(1)] * keeps, *x.shape[axis + 1 :]])

    def step_linear(self, x):
        if not is_fixed(x.shape[-1]) or not 0 < x.shape[-1][0] < 20:
            return None
        products = [self.op("MatMul", x.name, self.weight(x.shape[-1][0], 4)) for _ in range(2)]
        results = [self.op("Add", product, self.weight(4)) for product in products]
        name = self.op("Max", *results) if self.random.random() < 0.3 else results[0]
        return self.resized(name, x, x.rank - 1, fixed(4))

    def step_conv(self, x):
        if x.rank not in (3, 4) or not is_fixed(x.shape[1]) or not 0 < x.shape[1][0] < 20:
            return None
        name = self.op("Conv", x.name, self.weight(2, x.shape[1][0], *[1] * (x.rank - 2)))
        if self.random.random() < 0.5:
            name = self.op("BatchNormalization", name, *(abs(self.weight(2)) for _ in range(4)))
        return self.resized(name, x, 1, fixed(2))

    def step_branch(self, x):
        condition = self.op("Greater", self.size(self.random.choice(x.shape)), [2])
        branches = {}
        for attribute in ("then_branch", "else_branch"):
            first = len(self.nodes)
            result = self.step_unary(self.step_number(x))
            body, self.nodes[first:] = self.nodes[first:], []
            port = helper.make_tensor_value_info(result.name, TensorProto.FLOAT, None)
            branches[attribute] = helper.make_graph(body, attribute, [], [port])
        return Tensor(self.op("If", condition, **branches), x.shape)
