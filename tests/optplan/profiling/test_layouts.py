"""Sample files that need an option, or that look like the files of a public data set."""

import gzip

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optplan import InvalidInput, Profile, Table
from optplan.cli.main import main
from optplan.profiling import Profiler, numpy_samples

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.filterwarnings("ignore:these (tables|features) have")]

TABLES = [Table("user", 5000, 8), Table("item", 3000, 8)]
RNG = np.random.default_rng(0)
USERS = (RNG.zipf(1.3, 1100) % 5000).tolist()
ITEMS = [(RNG.zipf(1.2, length) % 3000).tolist() for length in [2, *RNG.integers(0, 5, len(USERS) - 1)]]
HASHES = RNG.integers(0, 2**32, (26, 40))[np.arange(26), RNG.zipf(1.2 + np.arange(26) / 20, (1100, 26)) % 40]
ROWS = 1000 + 7 * np.arange(26)


def read(*paths, tables=TABLES, **options):
    profiler = Profiler(tables)
    profiler.read(*paths, **options)
    return profiler.profile()


def profile_of(batch, tables):
    profiler = Profiler(tables)
    profiler.add(batch)
    return profiler.profile()


def text(header, cells=",", bag="|", digits="d", tail=""):
    def line(user, items):
        ids = bag.join(format(item, digits) for item in items)
        return format(user, digits) + cells + (f'"{ids}"' if cells in ids else ids) + tail

    return "\n".join([header] * bool(header) + list(map(line, USERS, ITEMS))) + "\n"


@pytest.fixture(scope="module")
def expected():
    return profile_of({"user": USERS, "item": ([id for bag in ITEMS for id in bag], list(map(len, ITEMS)))}, TABLES)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    def write(content):
        path.write_text(content)
        return path

    path = tmp_path_factory.mktemp("samples") / "samples.dat"
    return write


@pytest.mark.parametrize(
    ("content", "advice", "options"),
    [
        (text("user:token\titem:token_seq\trating:float", "\t", " ", tail="\t4.5"), None, {}),
        (text("user::item", "::"), None, {}),
        (text(None, "::", tail="::4"), "Name its 3 columns with --columns", {"columns": "user,item,rating"}),
        (text(None, tail=",x"), "--columns", {"columns": ["user", "item", ""]}),
        (text("userId,movieId"), "--columns", {"columns": "user,item"}),
        (text("user,item", digits="08x"), "pass --hex", {"hex": True}),
        (text("user,item", digits="#X"), "pass --hex", {"hex": True}),
        (text("user,item", bag="\x03"), r"pass --bag-separator '\\x03'", {"bag_separator": "\x03"}),
        (text("user,item", bag="-"), "pass --bag-separator '-'", {"bag_separator": "-"}),
        (text("user,item", bag="::"), "pass --bag-separator '::'", {"bag_separator": "::"}),
    ],
    ids=["typed", "colons", "movielens", "unnamed", "renamed", "hex", "0x", "control", "dash", "colons in bags"],
)
def test_a_refusal_names_the_option_that_reads_the_file(file, expected, content, advice, options):
    if advice:
        with pytest.raises(InvalidInput, match=advice):
            read(file(content))
    assert read(file(content), **options) == expected


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.sampled_from([",", "\t", ";", "::"]),
    st.sampled_from(["|", " ", ",", ";", "^", "\x02", "\x1f", "_", "/"]),
    st.sampled_from(["d", "x", "08X"]),
    st.booleans(),
    st.booleans(),
)
def test_the_options_combine(file, expected, cells, bag, digits, has_header, names_columns):
    content = text(f"user{cells}item" * has_header, cells, bag, digits)
    columns = "user,item" if names_columns or not has_header else None

    assert read(file(content), columns=columns, hex=digits != "d", bag_separator=bag) == expected


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("3::12|40::4\n", {"columns": "user,item"}, "has 3 columns, but --columns names 2"),
        ("3,12\n4,1,2\n", {"columns": "user,item"}, "line 2: has 3 cells"),
        ("3,12\n", {"columns": "user"}, "has 2 columns, but --columns names 1"),
        ("item,user\n3,12\n", {"columns": "user,item"}, "its header has 'user' in column 2, but --columns in 1"),
        ("3,1;2\n4,5;6\n", {"columns": "user,item"}, "either ',' or ';'.*--bag-separator"),
        ("x7,12\n4,1\n", {"columns": "user,item"}, "line 1: feature 'user'"),
        ("# day 1\n#user,item\n#N/A,12\n", {"columns": "user,item"}, "line 3: feature 'user'"),
        ("3,12\n", {"columns": "a,b"}, "no column that is named after a feature"),
        ("user:age,item:price\n3,12\n", {}, "no column that is named after a feature"),
        ("user,item\n3,1.5\n", {}, r"not '1\.5'$"),
        ("3,12\n", {"format": "criteo"}, "has 2 cells, not Criteo's 40"),
        ("3,12\n", {"format": "avazu"}, "unknown format 'avazu'"),
        ("3,12\n", {"columns": ""}, "columns must be a list of names"),
        ("3,12\n", {"bag_separator": "0"}, "no digit"),
        ("3,12\n", {"bag_separator": "a", "hex": True}, "no digit"),
    ],
)
def test_options_that_do_not_suit_the_file_are_refused(file, content, options, message):
    with pytest.raises(InvalidInput, match=message):
        read(file(content), **options)


def test_a_sample_does_not_pass_for_the_header_of_numbered_features(file):
    tables = [Table("0", 100, 8), Table("1", 100, 8)]

    with pytest.raises(InvalidInput, match="--columns"):
        read(file("7,9\n0,1\n5,5\n"), tables=tables)
    assert read(file("0,1\n7,\n0,1\n"), tables=tables).by_name["1"].pooling_factors == {"1": 0.5}


def test_ids_that_may_be_in_another_base_get_a_warning(file):
    with pytest.warns(UserWarning, match="the ids of 'user' have leading zeros.*pass --hex"):
        read(file("user,item\n00000011,7\n00000003,0\n"))
    with pytest.warns(UserWarning, match="the ids of 'item' have no letter"):
        read(file("user,item\n" + "".join(f"{number:x},{number}\n" for number in range(40))), hex=True)


def criteo_tables(name, first=0):
    return [Table(name.format(first + column), rows, 8) for column, rows in enumerate(ROWS.tolist())]


def criteo_profile(tables, columns=range(26)):
    return profile_of({t.name: HASHES[:, c] % t.rows for t, c in zip(tables, columns, strict=True)}, tables)


def criteo_text(start="1\t"):
    return "".join(start + "-1\t\t" + "5\t" * 11 + "\t".join(f"{id:08x}" for id in row) + "\n" for row in HASHES)


@pytest.mark.parametrize("tables", [criteo_tables("cat_{}"), criteo_tables("C{}", 1), criteo_tables("t{}_id")])
def test_criteo_goes_to_features_by_their_numbers(file, tables):
    with pytest.raises(InvalidInput, match="--format criteo"):
        read(file(criteo_text()), tables=tables)
    assert read(file(criteo_text()), tables=tables, format="criteo") == criteo_profile(tables)


def test_criteo_without_labels_with_a_header_or_in_a_folder_of_days(file, tmp_path):
    tables = criteo_tables("cat_{}")
    header = "\t".join(["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]) + "\n"
    lines = criteo_text().splitlines(keepends=True)
    (tmp_path / "day_2").write_text("".join(lines[:500]))
    (tmp_path / "day_10.gz").write_bytes(gzip.compress("".join(lines[500:]).encode()))
    (tmp_path / "readme.txt").write_text("not samples")

    found = [
        read(file(content), tables=tables, format="criteo") for content in (criteo_text(""), header + criteo_text())
    ]

    assert [*found, read(tmp_path, tables=tables, format="criteo")] == [criteo_profile(tables)] * 3


def test_criteo_for_some_of_its_columns_or_for_other_names(file):
    path, some = file(criteo_text()), [Table("C3", 500, 8), Table("C26", 700, 8)]
    columns = [""] * 24 + ["item", "user"]

    assert read(path, tables=some, format="criteo") == criteo_profile(some, [2, 25])
    with pytest.raises(InvalidInput, match="name Criteo's 26 columns of ids with --columns"):
        read(path, format="criteo")
    assert read(path, format="criteo", columns=columns) == criteo_profile(TABLES, [25, 24])


@pytest.mark.parametrize("tables", [criteo_tables("t{}"), criteo_tables("{}", 1)])
def test_mlperf_arrays(tmp_path, monkeypatch, tables):
    monkeypatch.setattr(numpy_samples, "CHUNK_IDS", 5000)
    ids = (HASHES % ROWS).astype(np.int32)
    (tmp_path / "days").mkdir()
    for day, part in zip((2, 10), np.split(ids, 2), strict=True):
        np.save(tmp_path / "days" / f"day_{day}_sparse.npy", part)
        np.save(tmp_path / "days" / f"day_{day}_dense.npy", np.zeros((len(part), 13)))
    np.save(tmp_path / "raw.npy", HASHES)
    np.savez(tmp_path / "multi_hot.npz", **{key: ids[:, [int(key)]] for key in sorted(map(str, range(26)))})
    sources = [("days", {}), ("raw.npy", {"format": "criteo"}), ("multi_hot.npz", {})]
    sources.append(("multi_hot.npz", {"columns": [table.name for table in tables]}))

    assert [read(tmp_path / name, tables=tables, **options) for name, options in sources] == [
        criteo_profile(tables)
    ] * 4


def test_the_columns_of_any_other_array_must_be_named(tmp_path):
    ids = HASHES[:, :3] % 3000
    np.save(tmp_path / "ids.npy", ids)

    with pytest.raises(InvalidInput, match=r"shape \(1100, 3\).*--columns"):
        read(tmp_path / "ids.npy")
    assert read(tmp_path / "ids.npy", columns="item,,user") == profile_of(
        {"item": ids[:, 0], "user": ids[:, 2]}, TABLES
    )


def test_the_options_apply_to_parquet(tmp_path, expected):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    items = ["^".join(f"{item:x}" for item in bag) for bag in ITEMS]
    parquet.write_table(arrow.table({"a": USERS, "b": items}), tmp_path / "samples.parquet")

    assert read(tmp_path / "samples.parquet", columns="user,item", hex=True, bag_separator="^") == expected


@pytest.mark.parametrize("separator", ["\x03", r"\x03", r"\003"])
def test_the_command_takes_the_options(file, tmp_path, expected, separator):
    (tmp_path / "tables.csv").write_text("name,rows,dim\nuser,5000,8\nitem,3000,8\n")
    paths = [tmp_path / "tables.csv", file(text(None, "::", "\x03", "x")), "-o", tmp_path / "profile.json"]

    assert main(["profile", *map(str, paths), "--columns", "user,item", "--hex", "--bag-separator", separator]) == 0
    assert Profile.load(tmp_path / "profile.json") == expected
