import os

import pytest

from burnish.pipeline.errors import BadInputError
from burnish.workers.errors import StoreError
from burnish.workers.storage.locating import locate
from tests.queued.in_process import plan_of
from tests.queued.models import write_files


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (
        "models/a.onnx",
        "models/a.0.npz",
        "models/a.1.npz",
        "models/a.onnx.data",
        "models/edges.0.npz",
        "models/._a.onnx",
        "models/.cache/old.onnx",
        "models/sub/Café 2.ONNX",
        "models/sub/Café 2.0.npz",
        "other[1]/a.onnx",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(b"x")


def names(*references, out="out", kind="convert", **given):
    plan = plan_of(references, out, sort_only=kind == "sort", **given)
    return [job.record.name for job in plan.jobs]


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("models", ["a.onnx", "sub/Café 2.ONNX"]),
        ("models/", ["a.onnx", "sub/Café 2.ONNX"]),
        ("models/sub/..", ["a.onnx", "sub/Café 2.ONNX"]),
        ("models/sub/Café 2.ONNX", ["Café 2.ONNX"]),
        ("models/*.onnx", ["a.onnx"]),
        ("models/s*", ["sub/Café 2.ONNX"]),
        ("models/**", ["a.onnx", "sub/Café 2.ONNX"]),
        ("**/a.onnx", ["models/a.onnx", "other[1]/a.onnx"]),
        ("other[1]", ["a.onnx"]),
        ("other[1]/*.onnx", ["a.onnx"]),
    ],
)
def test_results_are_named_from_where_the_reference_starts(reference, expected):
    assert names(reference) == expected


def test_paths_file_urls_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = tmp_path / "models/sub/Café 2.ONNX"
    assert names(model, model.as_uri(), "~/models/sub") == ["Café 2.ONNX"]


def test_sorting_takes_edge_lists_but_no_models_inputs():
    expected = ["a.onnx", "edges.0.npz", "sub/Café 2.ONNX"]
    assert names("models", kind="sort") == expected
    assert names("models/a.0.npz", "models/a.onnx", "models/edges.0.npz", kind="sort") == expected[:2]


def test_a_list_as_windows_saves_it(tmp_path):
    text = "\ufeffmodels/a.onnx\r\n\r\n  models/sub/Café 2.ONNX \r\nmodels/a.onnx"
    (tmp_path / "list.txt").write_bytes(text.encode())
    assert names("@list.txt") == ["a.onnx", "Café 2.ONNX"]
    (tmp_path / "list.txt").write_bytes(text.encode("utf-16"))
    with pytest.raises(BadInputError, match="UTF-8"):
        names("@list.txt")


def test_a_list_takes_quotes_and_comments(tmp_path):
    write_files(tmp_path, {"models/50% #1.onnx": b"x", "b # c/d.onnx": b"x"})
    lines = [
        "# the zoo",
        '"models/sub/Café 2.ONNX"  # as Windows copies a path',
        "models/50% #1.onnx",
        "models/a.onnx\t#was b.onnx",
        "  # models/absent.onnx",
        "'b # c'",
        "models/sub # a folder",
    ]
    (tmp_path / "list.txt").write_text("\n".join(lines))
    assert names("@list.txt") == ["Café 2.ONNX", "50% #1.onnx", "a.onnx", "d.onnx"]


def test_every_missing_entry_of_a_list_is_named_with_its_line(tmp_path):
    (tmp_path / "list.txt").write_text("gone.onnx\nmodels/a.onnx\n\nlost/*.onnx\n")
    with pytest.raises(BadInputError, match=r"list.txt, line 1: .*gone.onnx.*\nlist.txt, line 4: .*lost"):
        names("@list.txt")


def test_a_root_keeps_the_paths_of_listed_files():
    assert names("./models/a.onnx", "other[1]/a.onnx", root=".") == ["models/a.onnx", "other[1]/a.onnx"]
    assert names("models/sub", root="models/") == ["sub/Café 2.ONNX"]
    with pytest.raises(BadInputError, match=r"other\[1\]/a.onnx does not lie under --root models"):
        names("models/a.onnx", "other[1]/a.onnx", root="models")


def test_calibration_inputs_are_never_jobs(tmp_path):
    write_files(tmp_path, {"models/a.calibration/0.npz": b"x"})
    assert "a.calibration/0.npz" not in names("models", kind="sort")


def test_ready_made_variants_are_left_out_unless_they_are_named(tmp_path, caplog):
    caplog.set_level("INFO")
    write_files(tmp_path, {f"hub/{stem}.onnx": b"x" for stem in ("b", "b_int8", "b_quantized", "c_q4")})
    assert len(names("hub")) == 4
    assert names("hub", variants=["int8"]) == names("hub/*.onnx", variants=["q4"]) == ["b.onnx", "c_q4.onnx"]
    assert "Left out the ready-made variants b_int8.onnx, b_quantized.onnx" in caplog.text
    with pytest.raises(BadInputError, match=r"both be stored as .*out/b_int8.onnx"):
        names("hub", "hub/b_int8.onnx", variants=["int8"])


def test_earlier_results_inside_the_folder_are_no_sources():
    assert names("models", out="models/sub") == ["a.onnx"]


def test_links_are_followed_but_not_in_circles(tmp_path):
    (tmp_path / "models/linked").symlink_to("../other[1]")
    (tmp_path / "models/sub/up").symlink_to("..")
    (tmp_path / "models/broken.onnx").symlink_to("absent")
    assert names("models") == ["a.onnx", "broken.onnx", "linked/a.onnx", "sub/Café 2.ONNX"]


@pytest.mark.parametrize(
    ("references", "out", "message"),
    [
        (["models", "other[1]"], "out", "would both be stored as .*out/a.onnx; give --root"),
        (["models"], "models", "would overwrite"),
        (["models/a.onnx"], "models/sub/..", "would overwrite"),
        (["absent.onnx"], "out", "absent.onnx: no such file or folder"),
        (["models/*.pt"], "out", "found no .onnx file"),
        (["models/edges.0.npz"], "out", "needs --sort-only"),
        (["models/a.onnx.data"], "out", "expected an .onnx file"),
        ([], "out", "no sources"),
    ],
)
def test_refusals(references, out, message):
    with pytest.raises(BadInputError, match=message):
        names(*references, out=out)


def test_a_source_is_not_overwritten_through_a_link(tmp_path):
    (tmp_path / "alias").symlink_to("models")
    with pytest.raises(BadInputError, match="would overwrite"):
        names("models", out="alias")


def test_a_name_that_is_not_text_is_refused(tmp_path):
    (tmp_path / "models" / os.fsdecode(b"caf\xe9.onnx")).touch()
    with pytest.raises(BadInputError, match="not UTF-8"):
        names("models")


@pytest.mark.parametrize(
    "reference", ["", "ftp://127.0.0.1/a.onnx", "s3:///a.onnx", "s3:/bucket/a", "s3://a b/c", "s3://../c"]
)
def test_what_is_no_place(reference):
    with pytest.raises(StoreError):
        locate(reference)


def test_slashes_in_a_row_are_one():
    assert str(locate("s3://bucket//a//b/")) == "s3://bucket/a/b"
