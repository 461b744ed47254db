import gzip
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optplan import InvalidInput, Table, read_tables
from optplan.files.numbers import NumberStyle
from optplan.models.common.limits import MAX_TABLES
from optplan.models.common.text_files import MAX_TEXT_BYTES

CLEAN = "name,rows,dim,pooling_factors\nusér,30000000,128,20.5\nitem,39060,64,1|30\n"
EXPECTED = [Table("usér", 30_000_000, 128, pooling_factors=20.5), Table("item", 39_060, 64, pooling_factors=[1, 30])]
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "tables.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_tables(path)

    return read


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", "   "),
    "spaces after commas": CLEAN.replace(",", " , "),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal comma": CLEAN.replace(",", ";").replace(".", ","),
    "german": "name;rows;dim;pooling_factors\nusér;30.000.000;128;20,5\nitem;39.060;64;1|30\n",
    "french": "name;rows;dim;pooling_factors\nusér;30\u202f000\u202f000;128;20,5\nitem;39\xa0060;64;1|30\n",
    "thousands": CLEAN.replace("30000000", '"30,000,000"').replace("39060", '"39,060"'),
    "indian": CLEAN.replace("30000000", '"3,00,00,000"'),
    "underscores": CLEAN.replace("30000000", "30_000_000"),
    "scientific": CLEAN.replace("30000000", "3.00E+07").replace("128", "128.0"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "header in words": f"Table Name,NUM_EMBEDDINGS,embeddingDim,Pooling Factor\n{BODY}",
    "title": f"Tables by name rows dim\nsep=,\n,,,\n{CLEAN}",
    "empty rows and comments": f"{HEADER}\n\n,,,\n# it's \"old\n{BODY} \n{HEADER}\n",
    "trailing separators": CLEAN.replace("\n", ",,\n"),
    "pandas index": f",{HEADER}\n" + "".join(f"{i},{line}\n" for i, line in enumerate(BODY.splitlines())),
    "total": f"{CLEAN}Total,30039060,192,\n",
    "markdown": '|name|rows|dim|pooling_factors|\n|--|--:|--|--|\n|usér|3e7|128|20.5|\n| item |39060|64|"1|30"|\n',
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAME)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, name):
    assert read(SAME[name]) == EXPECTED


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (CLEAN.encode("cp1252"), "Windows-1252"),
        (CLEAN.replace("factors", "factors,owner"), "ignored the unknown columns.*owner"),
        (CLEAN.replace("20.5", '"20,5"'), "read as a decimal mark"),
        (f"{CLEAN}#clicks,1000,64,1\n", "line 4: skipped what looks like the table '#clicks'; .* in quotes"),
        (f"a,10,4\n{CLEAN}# b,10,4\n", "line 1: skipped what looks like the table 'a', and 1 more"),
    ],
)
def test_a_guess_comes_with_a_warning(read, content, warning):
    with pytest.warns(UserWarning, match=warning):
        assert read(content) == EXPECTED


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("row", "table"),
    [
        ('"#clicks",10,4,1', Table("#clicks", 10, 4)),
        ("a,10,4,1 000", Table("a", 10, 4, pooling_factors=1000)),
        ("a,10,4,1\u202f200", Table("a", 10, 4, pooling_factors=1200)),
        ("a,10 000,4,1 200", Table("a", 10_000, 4, pooling_factors=1200)),
        ("click_count,10,4,1", Table("click_count", 10, 4)),
    ],
)
def test_a_lookalike_that_leaves_no_doubt_is_read(read, row, table):
    assert read(CLEAN + row) == [*EXPECTED, table]


@pytest.mark.parametrize(
    ("row", "table", "warning"),
    [
        ("Average,10,4,1", Table("Average", 10, 4), "'Average' was read as a table"),
        ("ebc Total,10,4,1", Table("ebc Total", 10, 4), "'ebc Total' was read as a table"),
        ('a,10,4,"1,200"', Table("a", 10, 4, pooling_factors=1200), r"pooling_factors '1,200' could be 1200 or 1\|200"),
    ],
)
def test_a_lookalike_in_doubt_is_read_with_a_warning(read, row, table, warning):
    with pytest.warns(UserWarning, match=f"line 4: {warning}"):
        assert read(CLEAN + row) == [*EXPECTED, table]


def test_every_field_of_a_table_is_a_column_and_an_empty_cell_is_the_default(read):
    options = {"num_poolings": 2, "batch_sizes": [8, 4096], "feature_names": ["x", "y"], "module": "ebc"}
    assert read(
        "name,rows,dim,num_poolings,batch_sizes,feature_names,pooling,dtype,weighted,module\n"
        "a,10,4,2,8|4096,x | y,MEAN,FP16,TRUE,ebc\nb,20,8,,,,,,,\n"
    ) == [Table("a", 10, 4, pooling="mean", dtype="fp16", weighted=True, **options), Table("b", 20, 8)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (BODY, "no header line"),
        (HEADER, "no tables"),
        ("name,rows\na,1", "line 1: the column 'dim' is missing"),
        ("name,rows,dim,poolng_factors\na,1,4,2", "line 1: unknown column 'poolng_factors'; did you mean 'pooling_fac"),
        ("name,rows,dim,num_embeddings\na,1,4,2", "2 columns give 'rows'"),
        (f"Title\n\n{CLEAN}c,many,4", "line 6: rows must be a whole number, not 'many'"),
        (f"{CLEAN}c,10.5,4", "line 4: .*rows must be a whole number"),
        (f"{CLEAN}c,10²,4", "line 4: rows must be a whole number"),
        (f"{CLEAN}c,1e999,4", "line 4: .*rows"),
        (f"{CLEAN}c,-1,4", "line 4: .*rows must be between"),
        (f"{CLEAN}c,10,", "line 4: dim is empty"),
        (f"{CLEAN}c,10,4,nan", "line 4: pooling_factors must be a number"),
        (f"{CLEAN}c,10,4,1|", "line 4: pooling_factors must be a number"),
        (f"{CLEAN}c,10,4,1 200", r"line 4: pooling_factors '1 200' could be 1200 or 1\|200"),
        ("name,rows,dim,batch_sizes\na,10,4,128 256 512", r"line 2: batch_sizes .* or 128\|256\|512"),
        (f"{CLEAN}Average,15019530,96,17", "line 4: 'Average' sums up the rows above"),
        (f"{CLEAN}Total,30039060,192,\nMax,30000000,128,", "line 4: 'Total' sums up the rows above"),
        (f"{CLEAN}Subtotal:,30039060,192,\nc,10,4", "line 4: 'Subtotal:' sums up the rows above"),
        (f"{CLEAN}item,10,4", "line 4: the name 'item' is already on line 3"),
        (f"{CLEAN}c,30,000,000,128,1", "line 4: has 6 cells, but the header has 4; put quotes"),
        (f"{CLEAN}c,39,060,128", "line 4: dim '060' looks like the end of a longer number"),
        (f'{CLEAN}c,10,4,"1,30"', r"line 4: pooling_factors is '1,30', but .* separate features with \|"),
        ('name,rows,dim,pooling_factors\na,10,4,"1,516"', "line 2: pooling_factors '1,516' could be 1.516 or 1516"),
        ("name,rows,dim\na,10.000,4", "line 2: rows '10.000' could be 10 or 10000"),
        ("name,rows,dim,pooling\na,10,4,meen", "line 2: .*did you mean 'mean'"),
        ("name,rows,dim,module\na,10,4,ebc\nb,10,4,EBC", "line 3: module 'EBC' is nearly the earlier 'ebc'"),
        (f'{HEADER}\n"a,10,4\n{BODY}', "line 2: .*quote"),
        (b"PK\x03\x04\x00", "save the sheet as CSV"),
        (gzip.compress(CLEAN.encode(), mtime=0), "gzip"),
        (CLEAN.replace("item", "item\0"), "line 3: holds a NUL"),
    ],
)
def test_a_fault_is_named_with_its_file_and_line(read, content, message):
    with pytest.raises(InvalidInput, match=f"tables.csv.*{message}"):
        read(content)


def test_too_much_is_refused_before_any_row_is_checked(read, tmp_path):
    with pytest.raises(InvalidInput, match="more than 100,000 tables"):
        read("name,rows,dim\n" + "a,b,c\n" * (MAX_TABLES + 1))
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(MAX_TEXT_BYTES + 1)
    with pytest.raises(InvalidInput, match="which is the limit"):
        read_tables(tmp_path / "huge.csv")


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 2**40), st.integers(0, 10**9), st.sampled_from([".,", ",.", ". ", ",'"]), st.sampled_from(",;"))
def test_formatted_numbers_read_back(rows, hundredths, marks, separator):
    locale = str.maketrans(".,", marks)
    whole, fraction = f"{rows:,}".translate(locale), f"{hundredths / 100:,.2f}".translate(locale)
    style = NumberStyle.of([whole], [fraction], separator)
    assert (style.parse("rows", whole, True), style.parse("factor", fraction, False)) == (rows, hundredths / 100)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, len(CLEAN)), st.integers(0, 5), st.text(',;|"\n\t #.e0-', max_size=4))
def test_no_damage_gives_a_traceback(tmp_path_factory, start, length, insert):
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_text(CLEAN[:start] + insert + CLEAN[start + length :], encoding="utf-8")
    with warnings.catch_warnings(action="ignore"):
        try:
            assert all(isinstance(table, Table) for table in read_tables(path))
        except InvalidInput as error:
            assert str(error).startswith(str(path))
