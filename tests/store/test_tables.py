from pathlib import Path

from probe_runner.store.tables import TableWriter, read_batches, table_path


def test_a_row_is_given_in_order_or_by_name():
    table = TableWriter("calls", {"step": "int", "op": "str"}, Path.cwd)
    table.append((0, "add"))
    table.append({"op": "mul", "step": 1})
    table.flush()
    *_, batch = read_batches(table_path(Path.cwd(), "calls"), table.seal())
    assert batch.to_pydict() == {"step": [0, 1], "op": ["add", "mul"]}
