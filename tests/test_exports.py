"""What warehouses, databases and data frames export reads as the clean table does."""

import decimal
import gzip
import json
import os

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from neuralucb_jax import LinUCB, Policy
from neuralucb_jax.envs import from_file
from tests.test_formats import rows_of


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def visits(count=600):
    rng = np.random.default_rng(0)
    is_member, action = rng.random(count) < 0.5, rng.choice(["a", "b"], count)
    reward = is_member == (action == "a")
    return pd.DataFrame({"member": is_member, "x": rng.normal(size=count).round(2), "action": action, "reward": reward})


def fit(logs, **options):
    return Policy.from_logs(logs, agent=LinUCB(num_arms=2), epsilon=0, **options)


def choices(policy, records):
    return [policy.select(record).arm for record in records]


def test_partitions_are_columns_and_may_hold_the_action(tmp_path):
    for (member, action), part in visits().groupby(["member", "action"]):
        path = write(tmp_path / f"member={member}" / f"action={action}" / "part-0.parquet", b"")
        part[["x", "reward"]].to_parquet(path, index=False)
    assert choices(fit(tmp_path), [{"member": member, "x": 0} for member in (True, False)]) == ["a", "b"]


def test_a_partition_is_unescaped_and_one_above_the_root_is_read_only_if_it_is_wanted(tmp_path):
    write(tmp_path / "run=7" / "town=New%20York" / "a.csv", "x,y\n1,u\n")
    write(tmp_path / "run=7" / "town=__HIVE_DEFAULT_PARTITION__" / "a.csv", "x,y\n2,v\n")
    rows = rows_of(tmp_path / "run=7")
    assert rows == [{"x": "1", "y": "u", "town": "New York"}, {"x": "2", "y": "v", "town": None}]
    assert rows_of(tmp_path / "run=7" / "*" / "*.csv") == rows_of(tmp_path / "run=7" / "town=*") == rows
    assert [row["run"] for row in rows_of(tmp_path / "run=7", fields={"run": "Number"})] == ["7", "7"]


@pytest.mark.parametrize("pattern", ["", "**/*", "**/*.json"])
def test_temporary_and_empty_parts_are_not_read(tmp_path, pattern):
    for name in ("part-1.json", "_temporary/0/part-1.json", ".staging/part-1.json", "part-2.json.tmp"):
        write(tmp_path / name, '{"x": 1}\n')
    for name, content in {"part-0.json": b"", "part-3.json": gzip.compress(b"\n"), "_SUCCESS": b""}.items():
        write(tmp_path / name, content)
    assert rows_of(tmp_path / pattern) == [{"x": 1}]


@pytest.mark.parametrize("pattern", ["", "*/*.csv", "day=1"])
@pytest.mark.parametrize(("log", "name"), [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg")])
def test_a_table_with_a_log_of_its_files_is_refused_by_name(tmp_path, pattern, log, name):
    write(tmp_path / "day=1" / "part.csv", "x,y\n1,u\n")
    write(tmp_path / log, "{}")
    with pytest.raises(ValueError, match=name):
        rows_of(tmp_path / pattern)


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it counts the open files as Linux shows them")
@pytest.mark.parametrize("content", ["x,y\n1,u\n", '{"x": 1}\n', "1:0:0.5 | x:2\n", None])
def test_parts_are_not_held_open(tmp_path, content):
    from neuralucb_jax.tables.formats import Reading, open_table

    for index in range(40):
        path = write(tmp_path / f"part-{index}", gzip.compress((content or "").encode()))
        if content is None:
            pq.write_table(pa.table({"x": [1]}), path)
    before = len(os.listdir("/proc/self/fd"))
    with open_table(tmp_path, Reading()) as source:
        counts = [len(os.listdir("/proc/self/fd")) for _ in source.pieces()]
    assert len(counts) == 40
    assert max(counts) < before + 5


def test_a_dump_has_nulls_and_escaped_quotation_marks(tmp_path):
    path = write(tmp_path / "a.csv", 'q,n\n"say \\"hi\\", now",\\N\n"a\\\\b",2\n')
    assert rows_of(path) == [{"q": 'say "hi", now', "n": ""}, {"q": "a\\b", "n": "2"}]
    path = write(path, 'q,n\n"C:\\New\\",1\nD:\\Notes,2\n')  # here a backslash is itself
    assert [row["q"] for row in rows_of(path)] == ["C:\\New\\", "D:\\Notes"]
    assert rows_of(write(path, 'q,n\n"5\\", ok",1\nb,2\n'))[0] == {"q": '5", ok', "n": "1"}
    cells = ['split on \\", then join', "a,\\N,b", 'end\\"\nnext', "C:\\new"]
    pd.DataFrame({"q": cells, "n": 1}).to_csv(path, index=False)
    assert [row["q"] for row in rows_of(path)] == cells


def test_t_and_f_are_truth_values_only_in_a_column_of_nothing_else(tmp_path):
    log = visits()
    log.replace({True: "t", False: "f"}).to_csv(tmp_path / "a.csv", index=False)
    records = [{"member": value, "x": 0} for value in (True, "t", False, "f")]
    assert choices(fit(tmp_path / "a.csv"), records) == ["a", "a", "b", "b"]
    assert choices(fit(log), records) == ["a", "a", "b", "b"]
    with pytest.raises(ValueError, match="'t' is not a number"):
        fit(log.assign(reward=["t", "2"] * 300))


def test_a_json_object_in_a_cell_is_a_nested_object_in_logs_and_in_requests(tmp_path):
    log = visits()
    contexts = [{"user": {"member": bool(member)}, "x": x} for member, x in zip(log.member, log.x, strict=True)]
    log = log[["action", "reward"]].assign(context=list(map(json.dumps, contexts)))
    log.to_csv(tmp_path / "a.csv", index=False)
    policy, wanted = fit(tmp_path / "a.csv"), ["a" if each["user"]["member"] else "b" for each in contexts[:20]]
    assert choices(policy, [{"context": each} for each in contexts[:20]]) == wanted
    assert choices(policy, log[:20].to_dict("records")) == wanted
    assert [choice.arm for choice in policy.select_batch(log[:20])] == wanted
    for cell in ("{}", "", None, np.nan):
        assert (
            policy.select({"context": cell}).record == policy.select_batch(pd.DataFrame({"context": [cell]}))[0].record
        )
    log.loc[40, "context"] = '{"x": 0.'
    with pytest.raises(ValueError, match=r"'context', row 41: .* is no JSON object"):
        fit(log)
    assert rows_of(log, plain=["context"])[40]["context"] == '{"x": 0.'


def test_a_named_index_can_have_a_role_and_is_a_field_only_if_it_is_kept():
    log, record = visits(), {"member": True, "x": 0}
    assert choices(fit(log.set_index("action")), [record]) == ["a"]
    assert fit(log.set_index("x")).select(record).record == {"member": True}
    assert fit(log.set_index("x"), keep=["x"]).select(record).record == record


def test_merged_cells_each_have_the_merged_value(tmp_path):
    book = openpyxl.Workbook()
    for row in (["region", "shop", "n"], ["north", "a", 1], [None, "b", 2], [None, "c", 3], ["south", None, 4]):
        book.active.append(row)
    book.active.merge_cells("A2:A3")
    book.active.merge_cells("A5:B5")
    book.save(tmp_path / "a.xlsx")
    cells = [(row["region"], row["shop"]) for row in rows_of(tmp_path / "a.xlsx")]
    assert cells == [("north", "a"), ("north", "b"), ("", "c"), ("south", "south")]


def test_a_list_of_decimals_is_a_vector(tmp_path):
    vectors = [[decimal.Decimal(i) / 4, decimal.Decimal("-0.10")] for i in range(8)]
    pq.write_table(pa.table({"v": vectors, "label": [0, 1] * 4}), tmp_path / "a.parquet")
    np.testing.assert_allclose(from_file(tmp_path / "a.parquet").features, np.array(vectors, float), rtol=1e-6)


def test_objects_whose_keys_are_data_stay_text():
    assert rows_of({"basket": [f'{{"sku{i}": 1}}' for i in range(3000)]})[7] == {"basket": '{"sku7": 1}'}
