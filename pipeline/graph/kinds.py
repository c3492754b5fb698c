"""Families of standard operators that behave alike."""


def _kinds(names: str) -> frozenset[str]:
    return frozenset(names.split())


UNARY = _kinds(
    """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish Identity LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu"""
)
"""One input; each element of the output has the input's type and depends on one input element."""
ARITHMETIC = _kinds(
    "Add And BitShift BitwiseAnd BitwiseOr BitwiseXor Div Max Mean Min Mod Mul Or Pow Sub Sum Xor"
)
"""The inputs broadcast, and the output has the first one's type."""
PREDICATES = _kinds("Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual")
BROADCASTING = ARITHMETIC | PREDICATES | {"Where"}
ELEMENTWISE = UNARY | BROADCASTING | {"Cast", "Clip", "PRelu"}
COMMUTATIVE = _kinds("Add And Equal Mul Or Xor")
REDUCTIONS = _kinds(
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare"""
)
VIEWS = _kinds("Flatten Reshape Squeeze Unsqueeze")
"""They change a shape and leave the elements in their order."""
RANDOM = _kinds("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike")
