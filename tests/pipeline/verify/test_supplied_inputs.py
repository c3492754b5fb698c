import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto

from burnish.pipeline.errors import BadInputError
from burnish.pipeline.verify.verifier import Mismatch

RELU = "g (float[n, 2] x) => (float[n, 2] y) { y = Relu(x) }"
CAPPED = "g (float[n, 2] x) => (float[n, 2] y) <float top = {50}> { r = Relu(x)  y = Min(r, top) }"
LARGE = np.full((3, 2), 99, np.float32)


@pytest.fixture
def npz(tmp_path):
    def write(**arrays):
        np.savez(tmp_path / "inputs.npz", **arrays)
        return {"inputs": tmp_path / "inputs.npz", "verify_inputs": "inputs.npz"}

    return write


@pytest.mark.parametrize("array", [LARGE, LARGE.astype(">f4"), np.asfortranarray(LARGE)])
def test_they_show_what_generated_ones_miss(check, npz, array):
    assert check(RELU, CAPPED).status == "verified"
    with pytest.raises(Mismatch, match=r"inputs\.npz.*it is 50, not 99"):
        check(RELU, CAPPED, **npz(x=array, labels=np.arange(3)))


def test_generated_ones_are_tried_too(check, npz):
    with pytest.raises(Mismatch, match="generated inputs"):
        check(RELU, RELU.replace("Relu", "Abs"), **npz(x=LARGE))


def test_they_suffice_where_none_can_be_generated(check, npz):
    graph = "g (float[n] x) => (float[?] y) <int64[1] to = {1009}> { y = Reshape(x, to) }"
    verification = check(graph, **npz(x=np.ones(1009, np.float32)))
    assert (verification.status, verification.runs) == ("verified", 1)


@pytest.mark.parametrize(
    ("arrays", "options", "cause"),
    [
        ({"z": LARGE}, {}, r"lacks the inputs \['x'\]; it holds \['z'\]"),
        ({"x": LARGE.astype(np.int64)}, {}, "as int64, but the model takes float32"),
        ({"x": LARGE[0]}, {}, "takes rank 2"),
        ({"x": LARGE.T}, {}, "size 2 on axis 1"),
        ({"x": LARGE}, {"dims": {"n": 4}}, "'n' is pinned to 4"),
        ({"x": LARGE}, {"input_shapes": {"x": (4, 2)}}, r"pinned to \[4, 2\]"),
        ({"x": np.array([{}], object)}, {}, "Object arrays"),
    ],
)
def test_an_unfit_file_is_refused_if_named_and_passed_over_if_found(check, npz, arrays, options, cause):
    given = npz(**arrays)
    with pytest.raises(BadInputError, match=rf"^inputs\.npz .*{cause}"):
        check(RELU, **given, **options)
    assert check(RELU, inputs=given["inputs"], **options).runs == 2


def test_a_damaged_or_missing_file_is_refused(check, npz):
    given = npz(x=LARGE)
    path = given["inputs"]
    whole = path.read_bytes()
    for content in (b"", b"text", whole[:-30], whole.replace(LARGE.tobytes(), bytes(24))):
        path.write_bytes(content)
        with pytest.raises(BadInputError, match=r"cannot be read as an \.npz"):
            check(RELU, **given)
    path.unlink()
    with pytest.raises(BadInputError, match="No such file"):
        check(RELU, **given)


def test_values_on_which_the_original_fails(check, npz):
    graph = "g (int64[1] i) => (float[1] y) <float[2] t = {1, 2}> { y = Gather(t, i) }"
    given = npz(i=np.array([7]))
    with pytest.raises(BadInputError, match=r"does not run on inputs\.npz: Gather"):
        check(graph, **given)
    assert check(graph, inputs=given["inputs"]).runs == 2


def test_they_override_initializers_unless_those_are_frozen(check, npz):
    graph = "g (float[3, 2] x{}) => (float[3, 2] y) <float k = {{2}}> {{ y = Mul(x, k) }}"
    original, frozen = graph.format(", float k"), graph.format("")
    given = npz(x=LARGE, k=np.float32(3))
    with pytest.raises(Mismatch):
        check(original, frozen, **given)
    assert check(original, frozen, freeze_initializers=True, **given).status == "verified"


@pytest.mark.parametrize("words", [["é", "b"], ["é".encode(), b"b"]])
def test_strings(check, npz, words):
    graph = """g (string[2] x) => (int64[2] y) {{
        y = ai.onnx.ml.LabelEncoder<keys_strings = ["{}"], values_int64s = [1]>(x) }}"""
    with pytest.raises(Mismatch, match=r"inputs\.npz.*1 of 2 elements: at \[0\]"):
        check(graph.format("é"), graph.format("z"), **npz(x=np.array(words)))


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float32])
def test_bfloat16(check, npz, dtype):
    graph = "g (bfloat16[3, 2] x) => (float[3, 2] y) {{ f = Cast<to = 1>(x)  y = {}(f) }}"
    with pytest.raises(Mismatch, match="it is -99, not 99"):
        check(graph.format("Abs"), graph.format("Neg"), [TensorProto.BFLOAT16], **npz(x=LARGE.astype(dtype)))
