import gzip

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neuralucb_jax.envs import from_file
from neuralucb_jax.tables import limits
from tests.helpers import output_of, python

ROWS = [
    ["size", "town", "label"],
    [1.5, "Köln", "yes"],
    [-2.25, "Bern", "no"],
    [1200.5, "Köln", "no"],
    [4, "Bern", "yes"],
]
CLEAN = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
FEATURES, LABELS = [[1.5, 0, 1], [-2.25, 1, 0], [1200.5, 0, 1], [4, 1, 0]], [1, 0, 0, 1]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN.encode(),
    "tsv.gz": gzip.compress(CLEAN.replace(",", "\t").encode()),
    "decimal commas": GERMAN.encode(),
    "thousands": GERMAN.replace("1200", "1.200").encode(),
    "quoted thousands": CLEAN.replace("1200.5", '"1,200.5"').encode(),
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "title": ("Sales, 2025\n\n" + CLEAN).encode(),
    "blank rows": CLEAN.replace("\n", "\n,,\n\n").encode(),
    "header's case": CLEAN.replace("label", " Label ").encode(),
    "label's case": CLEAN.replace("yes", "Yes ", 1).encode(),
    "id": "".join(f"{i or 'ID'},{line}\n" for i, line in enumerate(CLEAN.splitlines())).encode(),
    "unlabelled row": (CLEAN + "7,Bern,?\n").encode(),
}


def read(tmp_path, content, **options):
    (tmp_path / "data").write_bytes(content.encode() if isinstance(content, str) else content)
    return from_file(tmp_path / "data", **{"label": "label", **options})


def assert_clean(env):
    assert (env.features.tolist(), env.labels.tolist()) == (FEATURES, LABELS)


@pytest.mark.parametrize("form", SAVED)
def test_text_as_people_save_it_reads_as_the_clean_file(tmp_path, form):
    assert_clean(read(tmp_path, SAVED[form]))


def test_parquet_xlsx_and_npz_read_as_the_clean_file(tmp_path):
    columns = {name: list(values) for name, *values in zip(*ROWS, strict=True)}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    np.savez(tmp_path / "a.npz", X=FEATURES, label=columns["label"])
    book = openpyxl.Workbook()
    for row in [["A title"], [], *ROWS]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    for suffix in ("parquet", "npz", "xlsx"):
        assert_clean(from_file(tmp_path / f"a.{suffix}"))


def test_the_index_that_pandas_appends_is_not_the_label(tmp_path):
    table = pa.table({"size": [1.5, 2.5, 3.5], "kind": ["Oak", "ash", "oak "], "__index_level_0__": [7, 2, 5]})
    pq.write_table(table, tmp_path / "a.parquet")
    env = from_file(tmp_path / "a.parquet")
    assert (env.classes, env.labels.tolist(), env.features.shape) == (("ash", "Oak"), [1, 0, 1], (3, 1))
    pq.write_table(table[:0], tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="no rows"):
        from_file(tmp_path / "a.parquet")


def test_equal_numbers_are_one_category(tmp_path):
    env = read(tmp_path, "version,label\n3.1,1\n3.2,1.0\n3.10,2\n", categorical=["version"])
    assert (env.features.tolist(), env.labels.tolist()) == ([[1, 0], [0, 1], [1, 0]], [0, 0, 1])


@pytest.mark.parametrize("form", ["2025-01-{:02} 10:30", "{}.1.2025", "1/{}/25", "{} March 2025", "Mar {}, 2025"])
def test_many_dates_are_dropped_and_named_unless_they_are_asked_for(tmp_path, capsys, form):
    content = "day;size;label\n" + "".join(f"{form.format(1 + i % 30)};{i % 7};{i % 2}\n" for i in range(90))
    assert read(tmp_path, content).features.shape == (90, 1) and "'day' (dates)" in capsys.readouterr().err
    assert read(tmp_path, content, categorical=["day"]).features.shape == (90, 31)


def test_a_space_in_a_header_stands_for_an_underscore(tmp_path):
    assert_clean(read(tmp_path, CLEAN.replace("label", "Is Sold"), label="is_sold"))


def test_gaps_are_filled_and_counted_in_one_line(tmp_path, capsys):
    env = read(tmp_path, "id,a,b,label\n1,1,x,0\n2,NA,?,1\n3,5,x,0\n4,,x,1\n5,2,x,\n")
    assert env.features.tolist() == [[1, 0, 1], [3, 1, 0], [5, 0, 1], [3, 0, 1]]
    (line,) = capsys.readouterr().err.splitlines()
    assert all(part in line for part in ("4 rows", "3 missing values", "'id' (an ID)", "1 row without a label"))


def test_columns_can_be_dropped_or_read_as_text(tmp_path):
    np.testing.assert_array_equal(
        read(tmp_path, CLEAN, drop=["Town"], categorical=["size"]).features, np.eye(4)[[1, 0, 3, 2]]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("-2.25", "two"), "column 'size', row 3: 'two' is not a number"),
        (CLEAN.replace("-2.25", "inf"), "column 'size', row 3"),
        ('a,label\n"1,234",x\n5,y\n', "column 'a', row 2.*decimal comma or a thousands"),
        ("a;label\n77.516;x\n5;y\n", "column 'a', row 2.*decimal point or a thousands"),
        (CLEAN.replace("Bern,no", "no"), "row 3 has 2 cells"),
        (CLEAN.replace("label", "lable"), "Did you mean 'lable'"),
        (CLEAN.replace("town", "Size"), "2 columns are named 'size'"),
        (CLEAN.replace("yes", "no"), "1 distinct values"),
        ("a,label\n" + "".join(f"1,{i}\n" for i in range(1001)), "from 2 to 1,000 arms"),
        ("a,label\n" + "".join(f"w{i // 2},{i % 2}\n" for i in range(4004)), "Column 'a' alone has 2,002"),
        ("1,2,3\n4,5,6\n", "Add a header"),
        ("1.0e+00,-2.5e-01,3\n4,5,6\n", "Add a header"),
        ("a,label\n45%,x\n5%,y\n", "column 'a', row 2: '45%' is not a number"),
        ('a,label\n"$1,200",x\n$5,y\n', "column 'a', row 2"),
        ("a,label\n" + "".join(f"{i if i < 12 else '-'},{i % 2}\n" for i in range(40)), "column 'a', row 14"),
        ("a,label\n" + "".join(f"{i % 2},{i}\n" for i in range(40)), "40 distinct values in 40 rows"),
        ("", "empty"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "truncated"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_doubtful_file_is_refused_with_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, content)


def column_of(cells):
    return "a,b,label\n" + "".join(f"{cell},{i % 7},{i % 2}\n" for i, cell in enumerate(cells))


@pytest.mark.parametrize("form", ["({})", "{} kg", "USD {}"])
def test_amounts_with_units_are_refused_and_not_taken_for_categories(tmp_path, form):
    with pytest.raises(ValueError, match="column 'a', row 2"):
        read(tmp_path, column_of(form.format(50 + i % 40) for i in range(120)))


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (["unknown"] + [f"2025-01-{1 + i % 30:02}" for i in range(119)], "dates"),
        ([f"{i % 24}:{i % 5}0" for i in range(240)], "times of day"),
    ],
    ids=["dates", "times"],
)
def test_moments_are_left_out_with_a_note(tmp_path, capsys, cells, reason):
    assert read(tmp_path, column_of(cells)).features.shape[1] == 1 and f"'a' ({reason})" in capsys.readouterr().err


def test_a_stray_quotation_mark_is_part_of_its_cell(tmp_path):
    assert read(tmp_path, column_of(['5" pipe', "valve", "tap"] * 9)).features.shape == (27, 4)


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("cells", [["", "1.5", "2.5"], ["a", "a", "b"]])
@pytest.mark.parametrize("form", [' "{}"', ' "{}" '])
def test_spaces_around_a_quoted_cell_change_nothing(tmp_path, form, cells, ending):
    def features(cells):
        return read(tmp_path, ending.join(["label,a", *(f"{i % 2},{x}" for i, x in enumerate(cells * 4))])).features

    np.testing.assert_array_equal(features([form.format(cells[0]), *cells[1:]]), features(cells))


def test_a_class_that_is_spelled_like_a_gap_can_be_kept(tmp_path, capsys):
    content = "a,label\n1,EU\n2,NA\n3,APAC\n"
    assert (
        read(tmp_path, content).classes == ("APAC", "EU")
        and "'NA' is a class, give `missing`" in capsys.readouterr().err
    )
    assert read(tmp_path, content, missing=["?"]).classes == ("APAC", "EU", "NA")


def test_a_hidden_sheet_does_not_win(tmp_path):
    book = openpyxl.Workbook()
    hidden, shown = book.active, book.create_sheet()
    for row in ROWS:
        shown.append(row)
    for row in [["x", "label"], *([i % 5, i % 3] for i in range(30))]:
        hidden.append(row)
    hidden.sheet_state, book.active = "hidden", 1
    book.save(tmp_path / "a.xlsx")
    assert_clean(from_file(tmp_path / "a.xlsx"))


def test_nanoseconds_are_read_without_pandas(tmp_path):
    moments = pa.array(1_700_000_000_000_000_001 + 10**14 * np.arange(60), pa.timestamp("ns"))
    pq.write_table(pa.table({"at": moments, "a": np.arange(60) % 7, "label": np.arange(60) % 2}), tmp_path / "a")
    program = """
import sys
class NoPandas:
    def find_spec(name, *_):
        if name == "pandas":
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, NoPandas)
import neuralucb_jax as nj
print(nj.envs.from_file(sys.argv[1]).features.shape)
"""
    assert output_of(python("-c", program, tmp_path / "a")) == "(60, 1)\n"


def test_a_string_that_parquet_stores_once_is_not_unpacked_for_each_row(tmp_path):
    codes = np.arange(100_000, dtype=np.int32) % 2
    texts = pa.DictionaryArray.from_arrays(codes, ["x" * 10**4, "y"])
    pq.write_table(pa.table({"a": texts, "label": codes}), tmp_path / "a", store_schema=False)
    before = pa.default_memory_pool().total_bytes_allocated()
    assert from_file(tmp_path / "a").features.shape == (100_000, 2)
    assert pa.default_memory_pool().total_bytes_allocated() - before < 10**8


def test_a_file_of_many_blocks_reads_as_one_and_names_a_late_row(tmp_path, monkeypatch):
    cells = [f"{i % 9}" for i in range(300)] + ["0.5", "NA"]
    whole = read(tmp_path, column_of(cells))
    for name in ("BLOCK_BYTES", "FIRST_BLOCK_BYTES"):
        monkeypatch.setattr(limits, name, 256)
    np.testing.assert_array_equal(read(tmp_path, column_of(cells)).features, whole.features)
    with pytest.raises(ValueError, match="column 'a', row 304: 'two'"):
        read(tmp_path, column_of([*cells, "two"]))


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(2**31)
    with pytest.raises(ValueError, match="over the limit of 1,024 MiB"):
        from_file(tmp_path / "huge.csv")


@given(st.integers(0, len(CLEAN)), st.binary(max_size=4) | st.sampled_from([b'"', b"\n", b",", b";", b"\r"]))
def test_any_damage_gives_finite_data_or_a_value_error(tmp_path_factory, position, inserted):
    try:
        env = read(tmp_path_factory.mktemp("f"), SAVED["clean"][:position] + inserted + SAVED["clean"][position:])
    except ValueError as error:
        assert str(error).startswith("Cannot read")
    else:
        assert np.isfinite(env.features).all()


@pytest.mark.parametrize(
    ("early", "late", "count"),
    [
        (['5" pipe'], ['"a\nb"', "e"], 3),
        (["a", "b"] * 200, [' "a"', ' "b"'], 2),
        ([], [f"{row}{seat}" for row in range(1, 12) for seat in "ABC"], 33),
        ([], ['"[0.0, 0.5]"', '"[0.5, 1.0, 2.0]"', '"[2.0, 3.0]"'], 3),
    ],
)
def test_odd_text_stays_categories_across_blocks(tmp_path, monkeypatch, early, late, count):
    for name in ("FIRST_BLOCK_BYTES", "BLOCK_BYTES", "HEAD_CHARACTERS"):
        monkeypatch.setattr(limits, name, 256)
    cells = early + late * 90
    env = read(tmp_path, "c\\Email(,label\n" + "".join(f"{cell},{i % 2}\n" for i, cell in enumerate(cells)))
    assert env.features.shape == (len(cells), count) and (env.features.sum(axis=1) == 1).all()
