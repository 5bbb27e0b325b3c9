import pyarrow as pa
import pyarrow.parquet as pq

from fairgrid.hub.parquet import write_tables


def test_every_column_has_a_page_index(suite_export):
    row_group = pq.read_metadata(suite_export / "data/my-doors/train.parquet").row_group(0)
    assert {row_group.column(index).has_offset_index for index in range(row_group.num_columns)} == {True}


def test_row_group_is_split_into_pages_of_100_rows(tmp_path):
    table = pa.table({"text": [f"row{index:03}" for index in range(500)]})
    write_tables(tmp_path / "rows.parquet", table.schema, [table])
    # The column index stores the minimum and maximum of each page, uncompressed and contiguous.
    content = (tmp_path / "rows.parquet").read_bytes()
    assert b"".join(b"\x06row%03d" % index for index in range(0, 500, 100)) in content
