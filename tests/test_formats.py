"""Each format gives the columns that it holds, or a message that names the cause."""

import decimal
import gzip
import json
import pickle

import numpy as np
import openpyxl
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neuralucb_jax.envs import from_file
from neuralucb_jax.tables import limits
from neuralucb_jax.tables.formats import Reading, open_table
from neuralucb_jax.tables.source import joined


def rows_of(table, **reading):
    with open_table(table, Reading(**reading)) as source:
        return joined(list(source.pieces())).data.to_pylist()


@pytest.fixture
def file(tmp_path):
    def write(content, name="data"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


TOWNS = {
    "cp1250": ["Łódź", "Kraków", "Gdańsk"],
    "cp1251": ["Москва", "Казань"],
    "cp1252": ["Orléans", "Besançon"],
    "shift_jis": ["東京", "大阪", "名古屋"],
    "gbk": ["北京", "上海", "广州"],
    "utf-8": ["Köln", "Москва"],
}


@pytest.mark.parametrize("encoding", TOWNS)
def test_an_encoding_is_detected(file, encoding):
    towns = TOWNS[encoding] * 20
    path = file("".join(f"{bmi},{town}\n" for bmi, town in [("BMI", "town"), *enumerate(towns)]).encode(encoding))
    assert [row["town"] for row in rows_of(path)] == towns


def test_an_encoding_can_be_named_and_a_wrong_guess_says_so(file, monkeypatch):
    path = file(("a,b\n" + "1,x\n" * 50 + "2,Tromsø\n").encode("cp1252"))
    monkeypatch.setattr(limits, "DETECTED_BYTES", 100)
    with pytest.raises(ValueError, match="Name its `encoding`"):
        rows_of(path)
    assert rows_of(path, encoding="cp1252")[-1]["b"] == "Tromsø"


def test_typed_numbers_do_not_follow_the_commas_in_another_column(tmp_path):
    prices, columns = [1.5, 12.125, 3.0, 12.125], {"ids": ["1,5", "2,7", "1,5", "3,25"], "label": [0, 1, 0, 1]}
    typed = pa.array([decimal.Decimal(f"{price:.3f}") for price in prices])
    pq.write_table(pa.table({"price": typed, **columns}), tmp_path / "a.parquet")
    for name, cells in {"a.xlsx": prices, "mixed.xlsx": [12.125, "NA", 12.125, 12.125]}.items():
        book = openpyxl.Workbook()
        for row in [["price", *columns], *zip(cells, *columns.values(), strict=True)]:
            book.active.append(row)
        book.save(tmp_path / name)
    for name, expected in {"a.parquet": prices, "a.xlsx": prices, "mixed.xlsx": [12.125] * 4}.items():
        assert from_file(tmp_path / name).features[:, 0].tolist() == expected


def test_nested_parquet_over_several_row_groups_gets_dotted_names(tmp_path):
    rows = [{"item": {"list_price": i / 2, "kind": "xy"[i % 2]}, "seen": ["a", f"t{i}"]} for i in range(9)]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a", row_group_size=4)
    flat = [{"item.list_price": i / 2, "item.kind": "xy"[i % 2], "seen": ["a", f"t{i}"]} for i in range(9)]
    assert rows_of(tmp_path / "a") == rows_of(pa.Table.from_pylist(rows)) == rows_of(rows) == flat


def test_a_polars_frame_may_have_categories_and_lists():
    columns = {"a": ["x", None, "y"], "b": ["u", "v", "u"], "c": [["p"], [], ["q", "r"]]}
    frame = pl.DataFrame(columns, schema_overrides={"a": pl.Categorical, "b": pl.Enum(["v", "u", "w"])})
    assert rows_of(frame) == frame.to_dicts()


def test_a_huge_cell_beside_a_line_break_is_read(file):
    rows = rows_of(file(f'a,b\n"x\ny",1\n"{"z" * 200_000}",2\nw,3\n'))
    assert [len(row["a"]) for row in rows] == [3, 200_000, 1]


def test_hexadecimal_is_no_number_in_any_block(file, monkeypatch):
    monkeypatch.setattr(limits, "FIRST_BLOCK_BYTES", 64)
    with pytest.raises(ValueError, match="row 102: '0x1F' is not a number"):
        from_file(file("a,label\n" + "".join(f"{i * 7 % 50},{i % 2}\n" for i in range(100)) + "0x1F,1\n"))


def test_daily_files_are_joined_by_name_in_natural_order(file, tmp_path):
    file("b,a\nx,2\n", "day2.csv"), file(gzip.compress(b'{"a": 10.125, "B": "y"}\n'), "day10.jsonl.gz")
    file("a,b\n", "day3.csv"), file("", "_SUCCESS")
    expected = [{"b": "x", "a": "2"}, {"b": "y", "a": "10.1250"}]
    assert rows_of(tmp_path) == rows_of(tmp_path / "day*") == expected
    file("a,b\n1,x\n2,y\nmany,y\n", "day11.csv")
    with pytest.raises(ValueError, match=r"row 4 of day11\.csv: 'many' is not a number"):
        from_file(tmp_path, "b")
    file("a,b\n1,x,3\n", "day11.csv")
    with pytest.raises(ValueError, match=r"day11\.csv: row 2 has 3 cells"):
        rows_of(tmp_path, expected=["a"])


VALUES = {"n": st.integers(-(2**53), 2**53), "x": st.floats(-1e9, 1e9), "s": st.text(), "l": st.lists(st.text())}
INNER = st.fixed_dictionaries({}, optional=VALUES)


@given(st.lists(st.fixed_dictionaries({"id": st.integers(0, 9)}, optional={"in": INNER}), min_size=1), st.booleans())
def test_json_lines_give_back_their_records_in_parts_of_any_size(tmp_path_factory, records, is_split):
    (path := tmp_path_factory.mktemp("f") / "a").write_text("\n\n".join(map(json.dumps, records)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "CELLS_IN_PIECE", 2 if is_split else 1000)
        rows = [{name: value for name, value in row.items() if value is not None} for row in rows_of(path)]
    assert rows == [{"id": r["id"], **{f"in.{name}": x for name, x in r.get("in", {}).items()}} for r in records]


PLAIN = "2:-1:0.25 | plan=paid tokens:5 new\n1:0:0.75 3 'first|user age:30\n"
BLOCKS = "shared |User who=Tom\n|Action topic=news\n0:-1:0.5 |Action topic=sport\n\nshared |User who=Ann\n"
BLOCKS += "0:0:0.4 |Action topic=news\n|Action topic=food\n"
EVENT = {"_label_cost": -1, "_label_probability": 0.8, "_label_Action": 2, "_labelIndex": 1, "a": [2, 1]}
EVENT["c"] = {"u": [{"sky": "blue"}], "_multi": [{"_tag": n, "j": {"price": p}} for n, p in (("tea", 2), ("mate", 3))]}
LABEL = "_label_action", "_label_cost", "_label_probability", "_available"


def test_vowpal_wabbits_logs_give_the_action_its_cost_its_probability_and_the_features(file):
    def read(content, *names):
        return [[row[name] for name in (*LABEL, *names)] for row in rows_of(file(content))]

    assert read(PLAIN, "plan", "tokens", "tags", "user.age") == [
        ["2", -1, 0.25, None, "paid", 5, ["new"], 0],
        ["1", 0, 0.75, ["1", "3"], None, 0, None, 30],
    ]
    assert read(BLOCKS, "User.who") == [
        ["sport", -1, 0.5, ["news", "sport"], "Tom"],
        ["news", 0, 0.4, ["news", "food"], "Ann"],
    ]
    events = "\n".join(map(json.dumps, [EVENT, EVENT | {"_skipLearn": True}]))
    assert read(events, "u.sky", "action.j.price") == [["mate", -1, 0.8, ["tea", "mate"], "blue", 3]]


def test_a_table_with_bars_is_not_taken_for_vowpal_wabbits(file):
    assert rows_of(file("|at|b\n0|10:30:00|x\n")) == [{"Unnamed: 0": "0", "at": "10:30:00", "b": "x"}]
    assert rows_of(file("at|b\n2024-01-01T12:30:00.5|x\n")) == [{"at": "2024-01-01T12:30:00.5", "b": "x"}]
    assert rows_of(file("shared|a b\n1|x\n")) == [{"shared": "1", "a b": "x"}]


@pytest.mark.parametrize(
    "text", [PLAIN, BLOCKS, json.dumps(EVENT), '{"a": {"b": [1, 2]}, "c": "x"}\n' * 2], ids=range(4)
)
@given(st.integers(0, 200), st.integers(0, 5), st.text('{}[]":|,=\n a1-', max_size=3))
def test_any_damage_gives_rows_or_a_value_error(tmp_path_factory, text, position, cut, inserted):
    (path := tmp_path_factory.mktemp("f") / "a").write_text(text[:position] + inserted + text[position + cut :])
    try:
        assert rows_of(path)
    except ValueError as error:
        assert str(error).startswith("Cannot read")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"a": 1}]', "one JSON array"),
        ('<?xml version="1.0"?><a/>', "XML"),
        (pickle.dumps([1]), "a pickle"),
        (b"ARROW1\0\0", "Feather"),
        (b"SQLite format 3\0", "SQLite"),
        ('{\n "a": 1\n}', "row 1 is no JSON object"),
        ('{"a": 1}\n[1]', "row 2 is no JSON object"),
        ('{"a": 1, "a": 2}', "'a' comes twice"),
        ('{"a": ' + "[" * 20 + "]" * 20 + "}", "limit of 16 levels"),
        ('{"a": ' * 100_000, "limit of 16 levels"),
        ("".join(f'{{"k{i}": 1}}\n' for i in range(2001)), "limit of 2,000 fields"),
        ("".join(f"1:0:0.5 | f{i}:2\n" for i in range(2001)), "limit of 2,000 fields"),
        ("1:0:0.5 2:1:0.5 | a\n", "2 actions with a cost"),
        ("1:0:0.5 | a\n1:0 | a\n", "row 2 is not of the form"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_is_not_read_is_refused_by_name(file, content, message):
    with pytest.raises(ValueError, match=message):
        rows_of(file(content))


def test_run_sees_the_fields_that_fit_does(file, capsys):
    ids = np.random.default_rng(0).integers(3, size=40)
    lines = (f"{7 + user},2026030{1 + i % 2},{i % 5},{i % 2}\n" for i, user in enumerate(ids))
    path = file("user_id,day,BID,label\n" + "".join(lines))
    assert from_file(path).features[:, :3].tolist() == np.eye(3)[ids].tolist()
    assert "4 features; categories in 'user_id'; numbers in 'BID'; dropped 'day' (dates)" in capsys.readouterr().err
    assert from_file(path, numeric=["user_id", "day"]).features.shape == (40, 3)
